"""LSCM's work on one level of the backbone: multimodal fusion, linguistic context, and the output."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from refseg_fast import ops
from refseg_fast.encoders import TextFeatures
from refseg_fast.models.config import ModelConfig
from refseg_fast.models.lscm.config import LSCMConfig
from refseg_fast.nn import LinguisticContext, MutanFusion
from refseg_fast.nn.casts import cast_weight
from refseg_fast.nn.layers import call, call_on_pixels, is_plain, is_plain_product, project
from refseg_fast.nn.layout import as_image, as_rows, per_expression
from refseg_fast.ops.formulas import without_autocast
from refseg_fast.text.tokenizer import Expressions

COORDINATES = 8


def coordinates(grid: int) -> Tensor:
    """P, `[grid²,8]`: each cell's left, top, right, bottom and centre in [-1, 1], then 1/W and 1/H."""
    edges = torch.linspace(-1, 1, grid + 1)
    top, left = torch.meshgrid(edges[:-1], edges[:-1], indexing="ij")
    bottom, right = torch.meshgrid(edges[1:], edges[1:], indexing="ij")
    cell = torch.full_like(left, 1 / grid)
    return torch.stack(
        [left, top, right, bottom, (left + right) / 2, (top + bottom) / 2, cell, cell], 2
    ).flatten(0, 1)


class LevelFeatures(NamedTuple):
    """A level's work per image."""

    for_fusion: Tensor
    """[V; P] through the multimodal fusion's own projection, or as it is if that module is to be called."""
    for_output: Tensor | None
    """[V; P] through the output's. None where the output takes M in place of V."""


class LSCMAttention(NamedTuple):
    words: Tensor
    """Each word's over the grid, `[E,T,H,W]`."""
    adjacency: Tensor | None
    """`[E,T,T]`. None without graph layers."""


class ConcatFusion(nn.Module):
    """The ablation of Mutan: M = n(ReLU(1×1 conv of [V; P; L])), with the same two stages."""

    def __init__(self, vision_channels: int, sentence_channels: int, channels: int, length: float) -> None:
        super().__init__()
        self.length = length
        self.vision = nn.Linear(vision_channels, channels)
        self.sentence = nn.Linear(sentence_channels, channels, bias=False)

    def forward(self, vision: Tensor, sentence: Tensor, *, image_index: Tensor | None = None) -> Tensor:
        fused = self.expression_stage(self.image_stage(as_rows(vision)), sentence, image_index)
        return as_image(fused, vision.shape[2:])

    def image_stage(self, pixels: Tensor) -> Tensor:
        return call_on_pixels(self.vision, pixels)

    def expression_stage(self, projected: Tensor, sentence: Tensor, image_index: Tensor | None) -> Tensor:
        total = per_expression(projected, image_index) + call(self.sentence, sentence)[:, None]
        return ops.unit_length(total.relu(), length=self.length)


class Level(nn.Module):
    """From a level of the backbone to Y = ReLU(1×1 conv of [Z̃; V; L; P]), with one weight per part."""

    coordinates: Tensor

    def __init__(self, config: ModelConfig, backbone_channels: int, backbone_stride: int) -> None:
        super().__init__()
        lscm: LSCMConfig = config.head
        width = lscm.channels
        self.grid, self.length = config.image_size // lscm.stride, lscm.feature_length
        # With no context module, M has no other way into the output.
        self.outputs_multimodal = lscm.output_features == "multimodal" or not lscm.context
        step = max(lscm.stride // backbone_stride, 1)
        self.vision = nn.Conv2d(backbone_channels, width, 2 * step - 1, step, step - 1)
        self.register_buffer("coordinates", coordinates(self.grid), persistent=False)
        fusion = MutanFusion if lscm.fusion == "mutan" else ConcatFusion
        self.fusion: Any = fusion(width + COORDINATES, width, width, length=self.length)
        self.context = None
        if lscm.context:
            layers = config.text.max_words if lscm.graph_layers == "adaptive" else lscm.graph_layers
            self.context = LinguisticContext(
                width, width, lscm.alpha, layers, True, lscm.out_channels, lscm.graph_layers == "adaptive"
            )
        self.from_features = nn.Linear(width, lscm.out_channels, bias=False)
        self.from_sentence = nn.Linear(width, lscm.out_channels)
        self.from_coordinates = nn.Linear(COORDINATES, lscm.out_channels, bias=False)
        # As one layer over all the parts would start.
        bound = (3 * width + COORDINATES) ** -0.5
        nn.init.uniform_(self.from_coordinates.weight, -bound, bound)

    def _fuses_in_stages(self) -> bool:
        return is_plain(self.fusion, MutanFusion) or is_plain(self.fusion, ConcatFusion)

    def image_stage(self, level: Tensor) -> LevelFeatures:
        vision = call(self.vision, level)
        if vision.shape[-1] != self.grid:
            with without_autocast(vision):
                vision = F.interpolate(vision, (self.grid, self.grid), mode="bilinear")
        located = ops.unit_length(as_rows(vision), length=self.length, appended=self.coordinates)
        for_fusion = self.fusion.image_stage(located) if self._fuses_in_stages() else located
        if self.outputs_multimodal:
            return LevelFeatures(for_fusion, None)
        if is_plain_product(self.from_features) and is_plain_product(self.from_coordinates):
            weights = [cast_weight(layer.weight) for layer in (self.from_features, self.from_coordinates)]
            return LevelFeatures(for_fusion, project(located, torch.cat(weights, 1)))
        return LevelFeatures(for_fusion, self._located_output(located[..., :-COORDINATES]))

    def _located_output(self, features: Tensor) -> Tensor:
        return call_on_pixels(self.from_features, features) + call(self.from_coordinates, self.coordinates)

    def forward(
        self,
        features: LevelFeatures,
        text: TextFeatures,
        expressions: Expressions,
        explain: bool = False,
        hints: Tensor | None = None,
    ) -> tuple[Tensor, LSCMAttention | None]:
        """The work per expression."""
        size, image_index, attention = (self.grid, self.grid), expressions.image_index, None
        if self._fuses_in_stages():
            multimodal = self.fusion.expression_stage(features.for_fusion, text.sentence, image_index)
        else:
            located = as_image(features.for_fusion, size)
            multimodal = as_rows(self.fusion(located, text.sentence, image_index=image_index))
        if hints is not None:
            multimodal = multimodal + hints
        if features.for_output is None:
            total = self._located_output(multimodal)
        else:
            total = per_expression(features.for_output, image_index)
        total += call(self.from_sentence, text.sentence)[:, None]
        if self.context is not None:
            inputs = (as_image(multimodal, size), text.words, expressions.parents)
            context = self.context(*inputs, word_mask=text.word_mask, return_attention=explain)
            if explain:
                context, attention = context[0], LSCMAttention(*context[1:])
            total.add_(as_rows(context), alpha=self.length)
        return as_image(total.relu_(), size), attention
