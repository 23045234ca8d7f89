"""The sums of a 3×3 convolution over an image that is upsampled ×2, for VLT's mask decoder."""

import torch.nn.functional as F
from torch import Tensor

from refseg_fast.ops.backend import Sizes
from refseg_fast.ops.cases import Draw, Inputs
from refseg_fast.ops.choice import Kernel
from refseg_fast.ops.formulas import widened
from refseg_fast.ops.inputs import follow_autocast, shape_error
from refseg_fast.ops.operator import Operator


def sum_taps(taps: Tensor) -> Tensor:
    """From each input pixel's product with each of the nine taps, `[B,H,W,9·C]`, to `[B,2H,2W,C]`.

    Taking the products before the upsampling needs a quarter of the multiplications.

    Examples:
        >>> ops.sum_taps(torch.randn(2, 13, 13, 9 * 16)).shape
        torch.Size([2, 26, 26, 16])
    """
    if taps.dim() != 4 or taps.shape[3] % 9 or not taps.is_floating_point():
        raise shape_error("sum_taps", "floating taps [B,H,W,9·C]", taps)
    return _OPERATOR(*follow_autocast(taps))


def _formula(taps: Tensor) -> Tensor:
    _, height, width, channels = taps.shape
    upsampled = F.pad(widened(taps).repeat_interleave(2, 1).repeat_interleave(2, 2), (0, 0, 1, 1, 1, 1))
    planes = upsampled.unflatten(3, (9, channels // 9)).unbind(3)
    first, *rest = (
        plane.narrow(1, k // 3, 2 * height).narrow(2, k % 3, 2 * width) for k, plane in enumerate(planes)
    )
    return sum(rest, first).to(taps.dtype)


def _fake(taps: Tensor) -> Tensor:
    return taps.new_empty(taps.shape[0], 2 * taps.shape[1], 2 * taps.shape[2], taps.shape[3] // 9)


def _backward_fake(grad: Tensor) -> Tensor:
    return grad.new_empty(grad.shape[0], grad.shape[1] // 2, grad.shape[2] // 2, 9 * grad.shape[3])


def _sizes(taps: Tensor) -> Sizes:
    return Sizes(taps.shape[0], 1, taps.shape[1] * taps.shape[2], taps.shape[3])


def _case(draw: Draw) -> Inputs:
    return [draw.normal(draw.batch, 1 + draw.rows % 7, 1 + draw.rows % 9, 9 * draw.channels)], {}


_OPERATOR = Operator(
    "sum_taps",
    differentiable=["taps"],
    results=["pixels"],
    formula=_formula,
    fake=_fake,
    linear_backward_fake=_backward_fake,
    sizes=_sizes,
    cases={"sum_taps": _case},
    kernels={"cpu": Kernel()},
)
