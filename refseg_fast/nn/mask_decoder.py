from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from refseg_fast import ops
from refseg_fast.nn.casts import cast_together, cast_weight
from refseg_fast.nn.conv_block import ConvBlock
from refseg_fast.nn.layers import is_plain, is_plain_conv, project, runs_eagerly_on_cpu
from refseg_fast.nn.layout import as_rows
from refseg_fast.ops.convolve import upsampled_conv2d


class MaskDecoder(nn.Module):
    """VLT's mask decoder: three 3×3 convolutions with two upsamplings between them, and a 1×1 readout.

    Args:
        in_channels: how many maps it reads. In VLT, each query gives one.
        channels: the width of its convolutions.

    Examples:
        >>> from refseg_fast.nn import MaskDecoder
        >>> MaskDecoder(in_channels=16, channels=32)(torch.randn(2, 16, 13, 13)).shape
        torch.Size([2, 1, 52, 52])
    """

    def __init__(self, in_channels: int, channels: int = 256) -> None:
        super().__init__()
        self.first = ConvBlock(in_channels, channels)
        self.second = ConvBlock(channels, channels)
        self.third = ConvBlock(channels, channels)
        self.logit = nn.Conv2d(channels, 1, 1)

    def forward(self, maps: Tensor) -> Tensor:
        """From maps `[B,in_channels,H,W]` to logits `[B,1,4H,4W]`."""
        with cast_together(self, maps):
            features = self.first(maps.contiguous(memory_format=torch.channels_last))
            return _upsampled_block(self.third, _upsampled_block(self.second, features), self.logit)


def _upsampled_block(block: Any, features: Tensor, readout: nn.Module | None = None) -> Tensor:
    if is_plain(block, ConvBlock) and is_plain_conv(block.conv, 3) and block.conv.bias is None:
        return block.finish(_upsampled_conv(cast_weight(block.conv.weight), features), readout)
    features = block(F.interpolate(features, scale_factor=2))
    return features if readout is None else readout(features)


def _upsampled_conv(weight: Tensor, features: Tensor) -> Tensor:
    """×2 nearest and then a 3×3 convolution, without the upsampled image."""
    pixels, filters = features.permute(0, 2, 3, 1), weight.permute(0, 2, 3, 1)
    if runs_eagerly_on_cpu(features) and _winograd_pays(pixels, filters):
        return ops.convolve(pixels, filters, upsample=True).permute(0, 3, 1, 2)
    if ops.backend_for("sum_taps", features) != "torch":
        taps = project(as_rows(features), weight.permute(2, 3, 0, 1).flatten(0, 2))
        return ops.sum_taps(taps.unflatten(1, features.shape[2:])).permute(0, 3, 1, 2)
    return upsampled_conv2d(features, weight)


def _winograd_pays(pixels: Tensor, filters: Tensor) -> bool:
    """It takes 25 products where the nine taps take 36, but in float32, which a wide layer notices."""
    is_wide_bfloat16 = pixels.dtype == torch.bfloat16 and pixels.shape[3] > 128
    if is_wide_bfloat16 and torch.cpu.get_capabilities().get("avx512_bf16"):
        return False
    return ops.backend_for("convolve", pixels, filters) != "torch"
