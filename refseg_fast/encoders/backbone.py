"""The image encoder: a network's last feature maps, with its normalisation, freezing and dropout."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from refseg_fast.encoders.frozen import run_frozen
from refseg_fast.encoders.network import BackboneConfig, ImageNetwork
from refseg_fast.encoders.timm_networks import timm_network
from refseg_fast.encoders.tiny import tiny_network
from refseg_fast.errors import InputError

# By `backbone.name`, or by its part before a colon. Any other name is timm's.
IMAGE_NETWORKS: dict[str, Callable[[BackboneConfig], ImageNetwork]] = {
    "tiny": tiny_network,
}


class FeaturePyramid(NamedTuple):
    """What the image encoder makes of I images."""

    levels: tuple[Tensor, ...]
    """`[I,C,H,W]` each, shallowest first and channels last."""


class Backbone(nn.Module):
    """From RGB images, 0 to 255, to the last `levels` feature maps."""

    mean: Tensor
    std: Tensor

    def __init__(self, config: BackboneConfig, levels: int, *, pretrained: bool) -> None:
        super().__init__()
        self.frozen, self.levels = config.frozen, levels
        build = IMAGE_NETWORKS.get(config.name.partition(":")[0], timm_network)
        self.network, channels, strides, mean, std = build(
            config if pretrained else dataclasses.replace(config, weights="random")
        )
        if len(channels) < levels:
            raise InputError(
                f"backbone {config.name} has {len(channels)} levels of features, and {levels} are needed"
            )
        self.channels, self.strides = list(channels[-levels:]), list(strides[-levels:])
        self.is_bgr = config.channel_order == "bgr"
        for name, given, own in (("mean", config.mean, mean), ("std", config.std, std)):
            values = given or (own[::-1] if self.is_bgr else own)
            self.register_buffer(name, torch.tensor(values).view(3, 1, 1) * 255)
        self.network.requires_grad_(not self.frozen)
        self.dropout = nn.Dropout2d(config.dropout)
        self.train()

    def train(self, mode: bool = True) -> "Backbone":
        super().train(mode)
        self.network.train(mode and not self.frozen)
        return self

    def forward(self, images: Tensor) -> FeaturePyramid:
        if self.is_bgr:
            images = images.flip(1)
        normalized = ((images - self.mean) / self.std).contiguous(memory_format=torch.channels_last)
        # The fused form has no backward, and a compiler fuses by itself.
        if torch.compiler.is_compiling() or (torch.is_grad_enabled() and not self.frozen):
            levels = self.network(normalized)
        else:
            levels = run_frozen(self.network, normalized)
        return FeaturePyramid(tuple(self.dropout(level) for level in levels[-self.levels :]))
