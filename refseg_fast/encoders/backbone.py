"""The image encoder: a network's last feature maps, with its normalisation, freezing and dropout."""

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from refseg_fast.encoders.aligned import AlignedEncoder
from refseg_fast.encoders.fast_layers import fast_layers
from refseg_fast.encoders.frozen import run_frozen
from refseg_fast.encoders.hub_networks import hub_network
from refseg_fast.encoders.network import BackboneConfig, ImageNetwork
from refseg_fast.encoders.resizing import at_side
from refseg_fast.encoders.sources import names_a_source
from refseg_fast.encoders.timm_networks import timm_network
from refseg_fast.encoders.tiny import tiny_network
from refseg_fast.errors import InputError

# By `backbone.name`, or by its part before a colon. Any other name is a hub's, a folder's or timm's.
IMAGE_NETWORKS: dict[str, Callable[[BackboneConfig], ImageNetwork]] = {
    "tiny": tiny_network,
}


class FeaturePyramid(NamedTuple):
    """What the image encoder makes of I images."""

    levels: tuple[Tensor, ...]
    """`[I,C,H,W]` each, shallowest first and channels last."""
    patch_embeddings: Tensor | None = None
    """`[I,D,L,h,w]`, in the space of the text encoder's phrases. Only with `additions.similarity`."""
    image_embedding: Tensor | None = None
    """`[I,D]`, in the same space."""

    def tensors(self) -> tuple[Tensor, ...]:
        """`Backbone.pyramid` puts them together again."""
        return *self.levels, *(part for part in self[1:] if isinstance(part, Tensor))


class Backbone(nn.Module):
    """From RGB images, 0 to 255, to the last `levels` feature maps.

    `image_size` is the images' side. Without it, a network of one size takes the one that it was trained at.
    `aligned_with` names a text encoder whose image tower is to run beside the network.

    `channels` and `strides` describe the levels, shallowest first.

    Examples:
        >>> from refseg_fast.encoders import Backbone, BackboneConfig
        >>> backbone = Backbone(BackboneConfig(name="resnet18"), levels=2, pretrained=False)
        >>> [level.shape for level in backbone(torch.zeros(1, 3, 64, 64)).levels]
        [torch.Size([1, 256, 4, 4]), torch.Size([1, 512, 2, 2])]
    """

    mean: Tensor
    std: Tensor

    def __init__(
        self,
        config: BackboneConfig,
        levels: int,
        *,
        pretrained: bool,
        image_size: int | None = None,
        aligned_with: str | None = None,
    ) -> None:
        super().__init__()
        self.frozen, self.levels = config.frozen, levels
        weights, side = config.weights if pretrained else "random", config.image_size or image_size
        built = _network(dataclasses.replace(config, weights=weights, image_size=side), levels)
        self.network, channels, strides, mean, std = built[:5]
        self.side = built.side or config.image_size
        if config.layers and not built.chose_layers:
            raise InputError(f"backbone.layers does nothing to {config.name}, which has stages: leave it out")
        if self.side and image_size:
            strides = [max(round(stride * image_size / self.side), 1) for stride in strides]
        self._has_linears = any(isinstance(layer, nn.Linear) for layer in self.network.modules())
        if len(channels) < levels:
            raise InputError(
                f"backbone {config.name} has {len(channels)} levels of features, and {levels} are needed: "
                "choose another --backbone.name"
            )
        self.channels, self.strides = list(channels[-levels:]), list(strides[-levels:])
        self.is_bgr = config.channel_order == "bgr"
        for name, given, own in (("mean", config.mean, mean), ("std", config.std, std)):
            values = given or (own[::-1] if self.is_bgr else own)
            self.register_buffer(name, torch.tensor(values).view(3, 1, 1) * 255)
        self.network.requires_grad_(not self.frozen)
        self.dropout = nn.Dropout2d(config.dropout)
        self.aligned = AlignedEncoder(aligned_with) if aligned_with else None
        self.train()

    def train(self, mode: bool = True) -> "Backbone":
        super().train(mode)
        self.network.train(mode and not self.frozen)
        return self

    def pyramid(self, tensors: Sequence[Tensor]) -> FeaturePyramid:
        return FeaturePyramid(tuple(tensors[: self.levels]), *tensors[self.levels :])

    def dropped(self, pyramid: FeaturePyramid) -> FeaturePyramid:
        # Not `_replace`, which the compiler of torch 2.11 cannot trace.
        levels = tuple(self.dropout(level) for level in pyramid.levels)
        return FeaturePyramid(levels, pyramid.patch_embeddings, pyramid.image_embedding)

    def forward(self, images: Tensor) -> FeaturePyramid:
        """From `images [I,3,S,S]` to their features."""
        embeddings = self.aligned(images) if self.aligned else ()
        if self.is_bgr:
            images = images.flip(1)
        normalized = ((images - self.mean) / self.std).contiguous(memory_format=torch.channels_last)
        normalized = at_side(normalized, self.side)
        with fast_layers() if self._has_linears else contextlib.nullcontext():
            # The fused form has no backward, and a compiler fuses by itself.
            if torch.compiler.is_compiling() or (torch.is_grad_enabled() and not self.frozen):
                levels = self.network(normalized)
            else:
                levels = run_frozen(self.network, normalized)
        return self.dropped(self.pyramid([*levels[-self.levels :], *embeddings]))


def _network(config: BackboneConfig, levels: int) -> ImageNetwork:
    if build := IMAGE_NETWORKS.get(config.name.partition(":")[0]):
        return build(config)
    return hub_network(config, levels) if names_a_source(config.name) else timm_network(config, levels)
