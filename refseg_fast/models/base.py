"""What both models have in common: two stages, so that an image's work is shared by its expressions."""

from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor, nn

from refseg_fast.models.backbone import Backbone
from refseg_fast.models.config import ModelConfig
from refseg_fast.models.text_encoders import TextEncoder
from refseg_fast.ops.formulas import widened


class Expressions(NamedTuple):
    tokens: Tensor
    """`[E,T]` vocabulary indices, padded on the right with 0."""
    parents: Tensor
    """`[E,T]`, each word's parent. Only LSCM reads them."""
    image_index: Tensor
    """`[E]`, each expression's image."""


class SegmentationModel(nn.Module):
    config: ModelConfig
    backbone: Backbone
    text: TextEncoder

    def forward(
        self, images: Tensor, tokens: Tensor, parents: Tensor, image_index: Tensor, stride: int = 1
    ) -> Tensor:
        """From `images [I,3,S,S]`, RGB from 0 to 255, and `Expressions` to logits `[E,K,S,S]`.

        The mask is the first of the K maps. The others are LSCM's per-level heads, in training mode only.
        With a `stride`, they are that many times smaller.
        """
        coarse = self.expression_stage(self.image_stage(images), Expressions(tokens, parents, image_index))
        return upsample_logits(coarse, self.config.image_size // stride)

    def image_stage(self, images: Tensor) -> list[Tensor]:
        """Everything that does not see the text."""
        raise NotImplementedError

    def expression_stage(
        self, features: list[Tensor], expressions: Expressions, seen: dict[str, Tensor] | None = None
    ) -> Tensor:
        """Logits on the model's own grid. The attention maps are put in `seen`, if it is given."""
        raise NotImplementedError


def upsample_logits(coarse: Tensor, size: int) -> Tensor:
    return F.interpolate(widened(coarse).contiguous(), (size, size), mode="bilinear")
