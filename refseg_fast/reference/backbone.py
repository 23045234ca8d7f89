"""The image encoder of both papers."""

from typing import Any, Self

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


class AlignedEncoder(nn.Module):
    """Not in the papers: SigLIP's embeddings of each patch, `[I,D,L,h,w]`, and of the image."""

    network: Any
    colour_mean: Tensor
    colour_std: Tensor
    side: int

    def train(self, mode: bool = True) -> Self:
        return super().train(False)

    def forward(self, images: Tensor) -> list[Tensor]:
        images = F.interpolate(images.to(self.colour_mean), self.side, mode="bilinear", antialias=True)
        layers, head = self.network((images - self.colour_mean) / self.colour_std), self.network.model.head
        tokens = torch.stack(layers, 1).movedim(2, -1)
        # Attention over one patch gives that patch's value.
        weight, bias = head.attention.in_proj_weight.chunk(3)[2], head.attention.in_proj_bias.chunk(3)[2]
        attended = head.attention.out_proj(F.linear(tokens, weight, bias))
        patches = attended + head.mlp(head.layernorm(attended))
        whole = head(layers[-1].flatten(2).mT)
        return [F.normalize(patches.movedim(-1, 1), dim=1), F.normalize(whole, dim=1)]


class Backbone(nn.Module):
    mean: Tensor
    std: Tensor
    network: nn.Module
    dropout: nn.Dropout2d
    aligned: AlignedEncoder | None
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

    def embeddings(self, images: Tensor, image_index: Tensor | None = None) -> list[Tensor]:
        found = [] if self.aligned is None else self.aligned(images)
        return found if image_index is None else [each[image_index] for each in found]
