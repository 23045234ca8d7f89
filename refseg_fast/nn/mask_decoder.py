from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from refseg_fast import ops
from refseg_fast.nn.casts import cast_together, cast_weight
from refseg_fast.nn.conv_block import ConvBlock
from refseg_fast.nn.layers import is_plain, is_plain_conv, project
from refseg_fast.nn.layout import as_rows


class MaskDecoder(nn.Module):
    """VLT's mask decoder: from maps `[B,in_channels,H,W]` to logits `[B,1,4H,4W]`."""

    def __init__(self, in_channels: int, channels: int = 256) -> None:
        super().__init__()
        self.first = ConvBlock(in_channels, channels)
        self.second = ConvBlock(channels, channels)
        self.third = ConvBlock(channels, channels)
        self.logit = nn.Conv2d(channels, 1, 1)

    def forward(self, maps: Tensor) -> Tensor:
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
    if ops.backend_for("sum_taps", features) != "torch":
        taps = project(as_rows(features), weight.permute(2, 3, 0, 1).flatten(0, 2))
        return ops.sum_taps(taps.unflatten(1, features.shape[2:])).permute(0, 3, 1, 2)
    # Without that kernel: one transposed convolution, and 4/9 of the multiplications. Each of its 4×4 taps is
    # the sum of a 2×2 window of the nine. The ONNX exporter would silently drop a `divisor_override`.
    taps = 4 * F.avg_pool2d(weight.flip(2, 3), 2, stride=1, padding=1)
    return F.conv_transpose2d(features, taps.transpose(0, 1), stride=2, padding=1)
