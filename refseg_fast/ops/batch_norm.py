"""What follows a convolution in VLT's blocks, in training."""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

from refseg_fast.ops.backend import row_sizes
from refseg_fast.ops.cases import Draw, Inputs, Shape
from refseg_fast.ops.choice import Kernel
from refseg_fast.ops.formulas import widened
from refseg_fast.ops.inputs import check_per_channel
from refseg_fast.ops.operator import Operator


def batch_norm(
    rows: Tensor,
    weight: Tensor,
    bias: Tensor,
    readout: Tensor | None = None,
    *,
    eps: float = 1e-5,
    slope: float = 1.0,
) -> tuple[Tensor, Tensor]:
    """Batch norm with the batch's own statistics, through a leaky ReLU. The dtype stays.

    Args:
        rows: `[B,N,C]`.
        weight: `[C]`, like the bias.
        readout: `[C]`. If it is given, each row is multiplied by it and summed, and so never stored.
        slope: of the activation below zero: 0 is ReLU, and 1 none.

    Returns:
        The result, `[B,N,C]` or with a readout `[B,N,1]`; and the channels' means and biased variances,
        `[2,C]` in float32, which carry no gradient.

    Examples:
        >>> rows, statistics = ops.batch_norm(torch.randn(2, 100, 32), torch.ones(32), torch.zeros(32))
        >>> rows.shape, statistics.shape
        (torch.Size([2, 100, 32]), torch.Size([2, 32]))
    """
    weight, bias = check_per_channel("batch_norm", rows, weight, bias)
    # An operator's differentiable inputs are never None, so an empty tensor stands for no readout.
    (readout,) = (weight.detach()[:0],) if readout is None else check_per_channel("batch_norm", rows, readout)
    activated, statistics = _OPERATOR(rows, weight, bias, readout, float(eps), float(slope))
    return activated, statistics.detach()


def _formula(
    rows: Tensor, weight: Tensor, bias: Tensor, readout: Tensor, eps: float, slope: float
) -> tuple[Tensor, Tensor]:
    wide = widened(rows)
    variance, mean = torch.var_mean(wide, (0, 1), correction=0)
    activated = F.leaky_relu(torch.addcmul(bias, wide - mean, weight * (variance + eps).rsqrt()), slope)
    if readout.numel():
        activated = (activated * readout).sum(2, keepdim=True)
    return activated.to(rows.dtype), torch.stack([mean, variance])


def _fake(rows: Tensor, weight: Tensor, bias: Tensor, readout: Tensor, *_: float) -> tuple[Tensor, Tensor]:
    batch, count, channels = rows.shape
    return rows.new_empty(batch, count, 1 if readout.numel() else channels), weight.new_empty(2, channels)


def _case(draw: Draw, reads_out: bool = False) -> Inputs:
    # Few values lie at the activation's kink, where rounding would decide the gradient.
    rows = draw.normal(draw.batch, draw.rows, draw.channels)
    weight, bias, readout = draw.weights(3, draw.channels)
    inputs = [rows + rows.sign() + 3, weight + weight.sign(), bias / 20]
    return [*inputs, readout] if reads_out else inputs, {"slope": 0.1}


_OPERATOR = Operator(
    "batch_norm",
    differentiable=["rows", "weight", "bias", "readout"],
    options=["float eps", "float slope"],
    results=["activated", "statistics"],
    kept_results=["statistics"],
    formula=_formula,
    fake=_fake,
    sizes=row_sizes,
    cases={"batch_norm": _case, "batch_norm_readout": functools.partial(_case, reads_out=True)},
    kernels={"cpu": Kernel(), "triton": Kernel(most_channels=4096)},
    trial_shape=Shape(batch=6, words=1, rows=1500, channels=264),
    typical_shape=Shape(batch=8, words=1, rows=10_816, channels=256),
)
