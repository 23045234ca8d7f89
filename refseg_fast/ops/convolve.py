"""Convolutions on a CPU: by Winograd's method for 3×3 filters, and with a frozen network's norm fused in."""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

from refseg_fast.ops.backend import Sizes, computed_once
from refseg_fast.ops.cases import Draw, Inputs, Shape
from refseg_fast.ops.choice import Kernel
from refseg_fast.ops.frozen_norm import frozen_norm
from refseg_fast.ops.inputs import follow_autocast, shape_error
from refseg_fast.ops.operator import Operator


def convolve(
    pixels: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    stride: int = 1,
    dilation: int = 1,
    upsample: bool = False,
) -> Tensor:
    """A convolution with a square filter of odd size K, padded so that stride 1 keeps the image's size.

    The kernel gives the pixels a gradient for K = 1 and 3 at stride 1. Other calls that need one run the
    formula.

    Args:
        pixels: `[B,H,W,C]`.
        weight: `[D,K,K,C]`. It need not be cast for half precision.
        bias: `[D]`.
        upsample: doubles the image first, by repeating its pixels. It needs K = 3, and no stride or dilation.

    Returns:
        `[B,H,W,D]`, with H and W divided by the stride and rounded up, or doubled by `upsample`.

    Examples:
        >>> layer = torch.nn.Conv2d(16, 32, 3, padding=1)
        >>> ops.convolve(torch.randn(2, 26, 26, 16), layer.weight.permute(0, 2, 3, 1), layer.bias).shape
        torch.Size([2, 26, 26, 32])
    """
    pixels, weight = _checked("convolve", pixels, weight, stride, dilation)
    if upsample and (weight.shape[1], stride, dilation) != (3, 1, 1):
        raise ValueError("convolve upsamples only before a 3×3 filter without a stride or a dilation")
    bias = weight.new_empty(0) if bias is None else _per_output("convolve", weight, bias)[0]
    needs_grad = pixels.requires_grad and torch.is_grad_enabled()
    if needs_grad and (stride > 1 or weight.shape[1] > 3):
        return _CONVOLVE.by_formula(pixels, weight, bias, stride, dilation, upsample, needs_grad)
    return _CONVOLVE(pixels, weight, bias, stride, dilation, upsample, needs_grad)


def frozen_convolve(
    pixels: Tensor,
    weight: Tensor,
    mean: Tensor,
    variance: Tensor,
    gain: Tensor,
    bias: Tensor,
    shortcut: Tensor | None = None,
    *,
    stride: int = 1,
    dilation: int = 1,
    eps: float = 1e-5,
    slope: float = 1.0,
    shortcut_last: bool = False,
) -> Tensor:
    """`convolve` and then `frozen_norm`, in one pass. The shortcut has the result's shape and dtype.

    The kernel has no backward, so a call that needs gradients runs the formula.

    Args:
        pixels: `[B,H,W,C]`.
        weight: `[D,K,K,C]`.
        mean: `[D]`, like the variance, the gain and the bias.

    Examples:
        >>> pixels, weight = torch.randn(2, 26, 26, 16), torch.randn(32, 3, 3, 16)
        >>> zeros, ones = torch.zeros(32), torch.ones(32)
        >>> ops.frozen_convolve(pixels, weight, zeros, ones, ones, zeros, stride=2).shape
        torch.Size([2, 13, 13, 32])
    """
    pixels, weight = _checked("frozen_convolve", pixels, weight, stride, dilation)
    if shortcut is not None and (
        shortcut.shape != _result_shape(pixels, weight, stride) or shortcut.dtype != pixels.dtype
    ):
        raise shape_error(
            "frozen_convolve", "a shortcut of the result's shape and dtype", pixels, weight, shortcut
        )
    inputs = (pixels, weight, *_per_output("frozen_convolve", weight, mean, variance, gain, bias), shortcut)
    options = (stride, dilation, float(eps), float(slope), shortcut_last)
    if torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in inputs):
        return _FROZEN_CONVOLVE.by_formula(*inputs, *options)
    return _FROZEN_CONVOLVE(*inputs, *options)


def _result_shape(pixels: Tensor, weight: Tensor, stride: int) -> tuple[int, ...]:
    batch, height, width, _ = pixels.shape
    return batch, (height - 1) // stride + 1, (width - 1) // stride + 1, weight.shape[0]


def _checked(name: str, pixels: Tensor, weight: Tensor, stride: int, dilation: int) -> tuple[Tensor, Tensor]:
    """The pixels as autocast wants them, and the weight in float32 at least."""
    shape = weight.shape
    if len(shape) != 4 or pixels.dim() != 4 or shape[1:] != (shape[1] | 1, shape[1], pixels.shape[3]):
        raise shape_error(name, "pixels [B,H,W,C] and a weight [D,K,K,C] with an odd K", pixels, weight)
    if stride < 1 or dilation < 1:
        raise ValueError(f"{name} needs a stride and a dilation of at least 1, got {stride} and {dilation}")
    (pixels,) = follow_autocast(pixels)
    dtype = torch.float64 if pixels.dtype == torch.float64 else torch.float32
    return pixels, weight if weight.dtype == dtype else weight.to(dtype)


def _per_output(name: str, weight: Tensor, *vectors: Tensor) -> list[Tensor]:
    shape, dtype = weight.shape[:1], weight.dtype
    for vector in vectors:
        if vector.shape != shape:
            raise shape_error(name, "a weight [D,K,K,C] and vectors [D]", weight, *vectors)
    return [vector if vector.dtype == dtype else vector.to(dtype) for vector in vectors]


def upsampled_conv2d(image: Tensor, filters: Tensor, bias: Tensor | None = None) -> Tensor:
    """×2 nearest and then `F.conv2d` with 3×3 filters, as one transposed convolution with 4/9 of the work."""
    # Each of its 4×4 taps is the sum of a 2×2 window of the nine. The ONNX exporter would silently drop a
    # `divisor_override`.
    taps = 4 * F.avg_pool2d(filters.flip(2, 3), 2, stride=1, padding=1)
    return F.conv_transpose2d(image, taps.transpose(0, 1), bias, stride=2, padding=1)


def _formula(
    pixels: Tensor, weight: Tensor, bias: Tensor, stride: int, dilation: int, upsample: bool, _: bool
) -> Tensor:
    image, filters = pixels.permute(0, 3, 1, 2), weight.permute(0, 3, 1, 2).to(pixels.dtype)
    added, padding = bias.to(pixels.dtype) if bias.numel() else None, weight.shape[1] // 2 * dilation
    if upsample:
        return upsampled_conv2d(image, filters, added).permute(0, 2, 3, 1)
    return F.conv2d(image, filters, added, stride, padding, dilation).permute(0, 2, 3, 1)


def _fake(
    pixels: Tensor, weight: Tensor, _: Tensor, stride: int, __: int, upsample: bool, ___: bool
) -> Tensor:
    batch, height, width, outputs = _result_shape(pixels, weight, stride)
    scale = 2 if upsample else 1
    return pixels.new_empty(batch, height * scale, width * scale, outputs)


def _frozen_formula(
    pixels: Tensor,
    weight: Tensor,
    mean: Tensor,
    variance: Tensor,
    gain: Tensor,
    bias: Tensor,
    shortcut: Tensor | None,
    stride: int,
    dilation: int,
    eps: float,
    slope: float,
    shortcut_last: bool,
) -> Tensor:
    convolved = _formula(pixels, weight, weight.new_empty(0), stride, dilation, False, False)
    inputs = (convolved.flatten(1, 2), mean, variance, gain, bias)
    added = None if shortcut is None else shortcut.flatten(1, 2)
    return frozen_norm(*inputs, added, eps=eps, slope=slope, shortcut_last=shortcut_last).reshape_as(
        convolved
    )


def _sizes(pixels: Tensor, weight: Tensor, *_: object, **__: object) -> Sizes:
    batch, height, width, channels = pixels.shape
    return Sizes(batch, weight.shape[0], height * width, channels)


@computed_once
def _torch_is_faster(dtype: torch.dtype) -> bool:
    """The kernels are tuned for AVX2 and AVX-512, and use no matrix unit."""
    if torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
        return True
    unit = {torch.bfloat16: "amx_bf16", torch.float16: "amx_fp16"}.get(dtype)
    return bool(unit and torch.cpu.get_capabilities().get(unit))


def _image_and_weight(draw: Draw, size: int) -> list[Tensor]:
    height, outputs = int(draw.rows**0.5), draw.channels + draw.words
    pixels = draw.normal(draw.batch, height, draw.rows // height + 1, draw.channels)
    # In the pixels' precision, as autocast would round them.
    weight = draw.normal(outputs, size, size, draw.channels, spread=1 / (size * draw.channels**0.5))
    return [pixels, weight.to(torch.promote_types(draw.dtype, torch.float32))]


def _case(draw: Draw, size: int, **options: int) -> Inputs:
    pixels, weight = _image_and_weight(draw, size)
    return [pixels, weight, *([] if options else [draw.weights(len(weight))])], options


def _frozen_case(draw: Draw, size: int, stride: int, shortcut_last: bool) -> Inputs:
    pixels, weight = _image_and_weight(draw, size)
    mean, deviation, gain, bias = draw.weights(4, len(weight))
    shortcut = draw.normal(*_result_shape(pixels, weight, stride))
    options = {"stride": stride, "slope": 0.1, "shortcut_last": shortcut_last}
    return [pixels, weight, mean, deviation.square() + 0.1, gain, bias, shortcut], options


_KERNELS = {"cpu": Kernel(loses=lambda _, dtype: _torch_is_faster(dtype))}
# Winograd's transforms add and subtract terms that are larger than the result.
_WINOGRAD_ROUNDINGS = 128
_TYPICAL_SHAPE = Shape(batch=8, words=256, rows=676, channels=256)

_CONVOLVE = Operator(
    "convolve",
    differentiable=["pixels", "weight", "bias"],
    options=["int stride", "int dilation", "bool upsample", "bool pixels_need_grad"],
    results=["convolved"],
    formula=_formula,
    fake=_fake,
    sizes=_sizes,
    cases={
        "convolve": functools.partial(_case, size=3),
        "convolve_dilated": functools.partial(_case, size=3, dilation=2),
        "convolve_upsampled": functools.partial(_case, size=3, upsample=True),
        "convolve_pointwise": functools.partial(_case, size=1),
    },
    kernels=_KERNELS,
    typical_shape=_TYPICAL_SHAPE,
    float32_roundings=_WINOGRAD_ROUNDINGS,
)

_FROZEN_CONVOLVE = Operator(
    "frozen_convolve",
    differentiable=[],
    others=[
        *(f"Tensor {name}" for name in ("pixels", "weight", "mean", "variance", "gain", "bias")),
        "Tensor? shortcut",
    ],
    options=["int stride", "int dilation", "float eps", "float slope", "bool shortcut_last"],
    results=["activated"],
    formula=_frozen_formula,
    fake=lambda pixels, weight, *rest: pixels.new_empty(_result_shape(pixels, weight, stride=rest[5])),
    sizes=_sizes,
    cases={
        "frozen_convolve": functools.partial(_frozen_case, size=3, stride=1, shortcut_last=False),
        "frozen_convolve_strided": functools.partial(_frozen_case, size=5, stride=2, shortcut_last=True),
    },
    kernels=_KERNELS,
    typical_shape=_TYPICAL_SHAPE,
    float32_roundings=_WINOGRAD_ROUNDINGS,
)
