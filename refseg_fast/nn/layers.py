"""Runs a module's layers: by a faster route if they are plain, and as they are if a user has changed them."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from refseg_fast import ops
from refseg_fast._torch_private import has_hooks, is_exporting, is_jit_tracing
from refseg_fast.nn.casts import cast_weight, is_plain_tensor
from refseg_fast.nn.layout import as_image, as_rows
from refseg_fast.ops.formulas import is_autocast

# In float32, a smaller linear layer on a few words takes less time than the Python around a kernel.
LARGE_WEIGHT = 1 << 16


def is_plain(layer: Any, kind: type[nn.Module]) -> bool:
    """Whether calling it does what `kind` does and no more: no adapter, hook, pruning or quantisation."""
    if type(layer) is not kind or has_hooks(layer) or "forward" in layer.__dict__:
        return False
    return (
        kind not in (nn.Linear, nn.Conv2d) or torch.compiler.is_compiling() or is_plain_tensor(layer.weight)
    )


def is_plain_conv(layer: Any, size: int) -> bool:
    """A plain `size`×`size` convolution that keeps the image's size, and has nothing else special."""
    return (
        is_plain(layer, nn.Conv2d)
        and (layer.kernel_size, layer.padding) == ((size, size), (size // 2, size // 2))
        and (layer.stride, layer.dilation, layer.groups, layer.padding_mode) == ((1, 1), (1, 1), 1, "zeros")
    )


def is_plain_product(layer: Any) -> bool:
    """A plain linear layer without a bias, which may therefore change places with another product."""
    return is_plain(layer, nn.Linear) and layer.bias is None


def runs_eagerly_on_cpu(inputs: Tensor) -> bool:
    """Where our convolutions serve. A compiler has its own, and an exporter needs torch's."""
    return inputs.is_cpu and not torch.compiler.is_compiling() and not is_jit_tracing()


def suits_convolve(layer: Any, image: Tensor) -> bool:
    """Whether `ops.convolve` can stand in for the layer."""
    if not (runs_eagerly_on_cpu(image) and is_plain(layer, nn.Conv2d) and image.dim() == 4):
        return False
    size, stride, dilation = layer.kernel_size[0], layer.stride[0], layer.dilation[0]
    padding = size // 2 * dilation
    found = (layer.kernel_size, layer.stride, layer.dilation, layer.padding, layer.groups, layer.padding_mode)
    return found == ((size | 1, size), (stride, stride), (dilation, dilation), (padding, padding), 1, "zeros")


def call(layer: Any, inputs: Tensor) -> Tensor:
    """`layer(inputs)`: by our kernels on a CPU, and on a GPU with the weights that `cast_together` made."""
    if is_plain(layer, nn.Sequential):
        for child in layer:
            inputs = call(child, inputs)
        return inputs
    return _call_on_gpu(layer, inputs) if inputs.is_cuda else _call_on_cpu(layer, inputs)


def _call_on_cpu(layer: Any, inputs: Tensor) -> Tensor:
    if suits_convolve(layer, inputs):
        pixels, weight = inputs.permute(0, 2, 3, 1), layer.weight
        # Permuted, a 1×1 weight's gradient would get strides that DDP warns of.
        weight = weight.flatten(1)[:, None, None] if weight.shape[2] == 1 else weight.permute(0, 2, 3, 1)
        options = {"stride": layer.stride[0], "dilation": layer.dilation[0]}
        return ops.convolve(pixels, weight, layer.bias, **options).permute(0, 3, 1, 2)
    is_linear = is_plain(layer, nn.Linear) and runs_eagerly_on_cpu(inputs)
    if is_linear and (layer.weight.numel() >= LARGE_WEIGHT or is_autocast(inputs)):
        return project(inputs, layer.weight, layer.bias)
    return layer(inputs)


def _call_on_gpu(layer: Any, inputs: Tensor) -> Tensor:
    if is_plain(layer, nn.Linear):
        return F.linear(inputs, cast_weight(layer.weight), cast_weight(layer.bias))
    if is_plain_conv(layer, 1):
        return as_image(
            project(as_rows(inputs), cast_weight(layer.weight).flatten(1), layer.bias), inputs.shape[2:]
        )
    if is_plain(layer, nn.Conv2d) and layer.padding_mode == "zeros":
        options = (layer.stride, layer.padding, layer.dilation, layer.groups)
        return F.conv2d(inputs, cast_weight(layer.weight), cast_weight(layer.bias), *options)
    return layer(inputs)


def call_on_pixels(layer: Any, rows: Tensor) -> Tensor:
    """`layer(rows)` for a linear layer that stands for a 1×1 convolution."""
    return project(rows, layer.weight, layer.bias) if is_plain(layer, nn.Linear) else layer(rows)


def project(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """A 1×1 convolution of rows `[B,N,C]`, by the faster route.

    On AMD processors with AVX-512, a convolution is twice as fast as the BLAS behind `linear`. On a GPU, a
    float32 convolution gets TF32, and in half precision `linear` adds the bias without another pass. An
    exported convolution would stand between two transposes. The image is one pixel high, as oneDNN's backward
    is several times slower on one that is a pixel wide.
    """
    if runs_eagerly_on_cpu(rows):
        *leading, channels = rows.shape
        count = math.prod(leading)
        pixels = rows.reshape(min(count, 1), 1, max(count, 1), channels)
        return ops.convolve(pixels, weight[:, None, None], bias).reshape(*leading, weight.shape[0])
    weight, bias = cast_weight(weight), cast_weight(bias)
    if (rows.is_cpu or (rows.dtype == torch.float32 and not is_autocast(rows))) and not is_exporting():
        return as_rows(F.conv2d(as_image(rows, (1, rows.shape[1])), weight[:, :, None, None], bias))
    return F.linear(rows, weight, bias)
