"""A small image network that needs no download."""

from torch import Tensor, nn

from refseg_fast.encoders.network import BackboneConfig, ImageNetwork
from refseg_fast.errors import InputError
from refseg_fast.nn.conv_block import ConvBlock


class TinyNetwork(nn.Module):
    CHANNELS = (16, 32, 48, 64)
    STRIDES = (2, 4, 8, 16)

    def __init__(self) -> None:
        super().__init__()
        self.stages = nn.ModuleList(
            nn.Sequential(ConvBlock(before, after, stride=2), ConvBlock(after, after))
            for before, after in zip((3, *self.CHANNELS), self.CHANNELS, strict=False)
        )

    def forward(self, images: Tensor) -> list[Tensor]:
        levels = [images]
        for stage in self.stages:
            levels.append(stage(levels[-1]))
        return levels[1:]


def tiny_network(config: BackboneConfig) -> ImageNetwork:
    if config.weights != "random":
        raise InputError('the "tiny" backbone has no pretrained weights: pass --backbone.weights random')
    return ImageNetwork(TinyNetwork(), TinyNetwork.CHANNELS, TinyNetwork.STRIDES, (0.5,) * 3, (0.25,) * 3)
