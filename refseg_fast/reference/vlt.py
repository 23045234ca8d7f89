"""VLT as the paper writes it, with one image per expression."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from refseg_fast import models, nn
from refseg_fast.models import backbone, transformer
from refseg_fast.models.base import upsample_logits
from refseg_fast.reference import ops


class Backbone(backbone.Backbone):
    def forward(self, images: Tensor) -> list[Tensor]:
        return self.features_by(self.network, images)


class PixelLinear(transformer.PixelLinear):
    def forward(self, rows: Tensor) -> Tensor:
        return F.linear(rows, self.weight, self.bias)


class Attention(transformer.Attention):
    def forward(self, targets: Tensor, sources: Tensor, source_mask: Tensor | None = None) -> Tensor:
        mask = None if source_mask is None else source_mask[:, None, None]
        attended = F.scaled_dot_product_attention(*self.project(targets, sources), mask)
        return self.output(attended.transpose(1, 2).flatten(2))


class QueryGeneration(nn.QueryGeneration):
    def forward(
        self,
        vision: Tensor,
        words: Tensor,
        *,
        word_mask: Tensor | None = None,
        image_index: Tensor | None = None,
        return_attention: bool = False,
    ) -> Any:
        vision = vision if image_index is None else vision[image_index]
        guides = self.vision_projection(self.maps(vision).flatten(2)).relu()  # Eq. 1
        keys, values = self.key_projection(words).relu(), self.value_projection(words).relu()
        results = ops.query_attention(guides, keys, values, word_mask=word_mask, scale=1)  # Eq. 2-3
        return results if return_attention else results[0]


class MaskDecoder(nn.MaskDecoder):
    def forward(self, maps: Tensor) -> Tensor:
        features = self.second(F.interpolate(self.first(maps), scale_factor=2))
        return self.logit(self.third(F.interpolate(features, scale_factor=2)))


class VLT(models.VLT):
    def forward(
        self, images: Tensor, tokens: Tensor, parents: Tensor, image_index: Tensor, stride: int = 1
    ) -> Tensor:
        vision = self.vision_features(images[image_index])
        words, state, word_mask = self.text(tokens)
        queries = None
        if self.config.vlt.attention and self.config.vlt.queries == "generated":
            queries = self.query_generation(vision, words, word_mask=word_mask)
        pixels = (vision.flatten(2).mT + self.positions) * state[:, None]
        maps = self.response_to(pixels, queries, words, word_mask)
        return upsample_logits(self.mask_decoder(maps), self.config.image_size // stride)


TWINS = (Backbone, PixelLinear, Attention, QueryGeneration, MaskDecoder, VLT)
