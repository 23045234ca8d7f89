"""Runs a module's layers: by a faster route if they are plain, and as they are if a user has changed them."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from refseg_fast._torch_private import has_hooks, is_exporting
from refseg_fast.nn.casts import cast_weight, is_plain_tensor
from refseg_fast.nn.layout import as_image, as_rows
from refseg_fast.ops.formulas import is_autocast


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


def call(layer: Any, inputs: Tensor) -> Tensor:
    """`layer(inputs)`, with the weights that `cast_together` has made, if any."""
    if not inputs.is_cuda:
        return layer(inputs)
    if is_plain(layer, nn.Sequential):
        for child in layer:
            inputs = call(child, inputs)
        return inputs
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
    """A 1×1 convolution of rows `[B,N,C]`, by the faster library.

    On AMD processors, oneDNN's convolution is twice as fast as the BLAS behind `linear`. On a GPU, a float32
    convolution gets TF32, and in half precision `linear` adds the bias without another pass. An exported
    convolution would stand between two transposes.
    """
    weight, bias = cast_weight(weight), cast_weight(bias)
    if (rows.is_cpu or (rows.dtype == torch.float32 and not is_autocast(rows))) and not is_exporting():
        return as_rows(F.conv2d(as_image(rows, (rows.shape[1], 1)), weight[:, :, None, None], bias))
    return F.linear(rows, weight, bias)
