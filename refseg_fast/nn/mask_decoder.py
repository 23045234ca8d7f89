import torch
import torch.nn.functional as F
from torch import Tensor, nn

from refseg_fast.nn.conv_block import ConvBlock


class MaskDecoder(nn.Module):
    """VLT's mask decoder: from maps `[B,in_channels,H,W]` to logits `[B,1,4H,4W]`."""

    def __init__(self, in_channels: int, channels: int = 256) -> None:
        super().__init__()
        self.first = ConvBlock(in_channels, channels)
        self.second = ConvBlock(channels, channels)
        self.third = ConvBlock(channels, channels)
        self.logit = nn.Conv2d(channels, 1, 1)

    def forward(self, maps: Tensor) -> Tensor:
        features = self.first(maps.contiguous(memory_format=torch.channels_last))
        for block in (self.second, self.third):
            features = block.activation(block.norm(_upsampled_conv(features, block.conv.weight)))
        return self.logit(features)


def _upsampled_conv(features: Tensor, weight: Tensor) -> Tensor:
    """×2 nearest and then a 3×3 convolution, as one transposed convolution with 4/9 of the multiplications."""
    taps = F.pad(weight.flip(2, 3).transpose(0, 1), (1, 1, 1, 1))
    taps = taps[:, :, 1:] + taps[:, :, :-1]
    taps = taps[..., 1:] + taps[..., :-1]
    return F.conv_transpose2d(features, taps, stride=2, padding=1)
