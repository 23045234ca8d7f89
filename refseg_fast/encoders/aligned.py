"""SigLIP's image tower, which brings a photo and its patches into the space of its text tower's phrases."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from refseg_fast.encoders.fast_layers import fast_layers
from refseg_fast.encoders.network import BackboneConfig
from refseg_fast.encoders.origins import open_encoder
from refseg_fast.encoders.resizing import at_side
from refseg_fast.encoders.sources import Source, absolute_name, names_a_source
from refseg_fast.encoders.transformers_networks import describe, transformers_network
from refseg_fast.errors import InputError

ALIGNED_LAYERS = 2
"""The last but one finds small objects better than the last, so both are given."""
_MODEL_TYPE = "siglip"


def has_image_tower(text_encoder: str) -> bool:
    if not names_a_source(text_encoder):
        return False
    return Source(absolute_name(text_encoder, "text.encoder")).config().get("model_type") == _MODEL_TYPE


class AlignedEncoder(nn.Module):
    """Always frozen, and at the size that it was trained at."""

    mean: Tensor
    std: Tensor

    def __init__(self, name: str) -> None:
        super().__init__()
        origin, weights = open_encoder(name, "image", describe)
        settings = origin.description["config"]
        if settings.get("model_type") != _MODEL_TYPE:
            raise InputError(
                f"additions.similarity needs SigLIP with both its towers as text.encoder, not {origin.name}: "
                "pass --additions.similarity false"
            )
        depth = settings["vision_config"].get("num_hidden_layers", 12)
        layers = list(range(depth - ALIGNED_LAYERS + 1, depth + 1))
        built = transformers_network(BackboneConfig(layers=layers), ALIGNED_LAYERS, origin, weights)
        network: Any = built.module.requires_grad_(False)
        network.model.use_head = False  # `forward` calls it.
        self.network = network
        self.side, self.channels = built.side, built.channels[-1]
        for buffer, values in (("mean", built.mean), ("std", built.std)):
            self.register_buffer(buffer, torch.tensor(values).view(3, 1, 1) * 255, persistent=False)
        self.train()

    def train(self, mode: bool = True) -> "AlignedEncoder":
        return super().train(False)

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """From RGB, 0 to 255, to vectors of length 1: the patches' `[I,D,L,h,w]` and the image's `[I,D]`."""
        resized = at_side(images.to(self.mean.dtype), self.side)
        head = self.network.model.head
        with fast_layers():
            tokens = torch.stack(
                [level.movedim(1, -1) for level in self.network((resized - self.mean) / self.std)], 1
            )
            # What the pooling head would give if it attended to one patch alone.
            attention, width = head.attention, self.channels
            values = F.linear(
                tokens, attention.in_proj_weight[2 * width :], attention.in_proj_bias[2 * width :]
            )
            pooled = attention.out_proj(values)
            patches = pooled + head.mlp(head.layernorm(pooled))
            whole = head(tokens[:, -1].flatten(1, 2))
        return F.normalize(patches, dim=-1).movedim(-1, 1), F.normalize(whole, dim=-1)
