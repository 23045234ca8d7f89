"""The image encoder of both papers."""

from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class ConvBlock(nn.Module):
    conv: nn.Conv2d
    norm: nn.BatchNorm2d
    activation: nn.LeakyReLU

    def forward(self, features: Tensor) -> Tensor:
        return self.activation(self.norm(self.conv(features)))


class TinyNetwork(nn.Module):
    stages: nn.ModuleList

    def forward(self, features: Tensor) -> list[Tensor]:
        levels = []
        for stage in self.stages:
            features = stage(features)
            levels.append(features)
        return levels


class Backbone(nn.Module):
    mean: Tensor
    std: Tensor
    network: nn.Module
    dropout: nn.Dropout2d
    levels: int
    frozen: bool
    is_bgr: bool
    side: int | None

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        if self.frozen:
            self.network.eval()
        return self

    def forward(self, images: Tensor, image_index: Tensor | None = None) -> list[Tensor]:
        """The last levels, shallowest first: computed once per image, and then repeated per expression."""
        if self.is_bgr:
            images = images.flip(1)
        images = ((images - self.mean) / self.std).contiguous(memory_format=torch.channels_last)
        if self.side not in (None, images.shape[-1]):
            images = F.interpolate(images, self.side, mode="bilinear", antialias=self.side < images.shape[-1])
        levels = [self.dropout(level) for level in self.network(images)[-self.levels :]]
        return levels if image_index is None else [level[image_index] for level in levels]
