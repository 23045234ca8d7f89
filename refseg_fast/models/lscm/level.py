"""LSCM's work on one level of the backbone: multimodal fusion, linguistic context, and the output."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from refseg_fast.encoders import TextFeatures
from refseg_fast.models.config import ModelConfig
from refseg_fast.models.lscm.config import LSCMConfig
from refseg_fast.nn import LinguisticContext, MutanFusion
from refseg_fast.nn.layout import as_image, as_rows, per_expression, project
from refseg_fast.ops.formulas import unit_length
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
    """[V; P] through the multimodal fusion's own projection."""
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

    def image_stage(self, pixels: Tensor) -> Tensor:
        return project(pixels, self.vision.weight, self.vision.bias)

    def expression_stage(self, projected: Tensor, sentence: Tensor, image_index: Tensor) -> Tensor:
        total = per_expression(projected, image_index) + self.sentence(sentence)[:, None]
        return unit_length(total.relu()) * self.length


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

    def vision_features(self, level: Tensor) -> Tensor:
        """V before its normalisation."""
        vision = self.vision(level)
        size = (self.grid, self.grid)
        return vision if vision.shape[-1] == self.grid else F.interpolate(vision, size, mode="bilinear")

    def image_stage(self, level: Tensor) -> LevelFeatures:
        vision = unit_length(as_rows(self.vision_features(level)))
        vision = vision if self.length == 1 else vision * self.length
        located = torch.cat([vision, self.coordinates.to(vision.dtype).expand(len(vision), -1, -1)], 2)
        if self.outputs_multimodal:
            return LevelFeatures(self.fusion.image_stage(located), None)
        weight = torch.cat([self.from_features.weight, self.from_coordinates.weight], 1)
        return LevelFeatures(self.fusion.image_stage(located), project(located, weight))

    def expression_stage(
        self, features: LevelFeatures, text: TextFeatures, expressions: Expressions
    ) -> tuple[Tensor, LSCMAttention | None]:
        size, attention = (self.grid, self.grid), None
        multimodal = self.fusion.expression_stage(features.for_fusion, text.sentence, expressions.image_index)
        if features.for_output is None:
            total = project(multimodal, self.from_features.weight) + self.from_coordinates(self.coordinates)
        else:
            total = per_expression(features.for_output, expressions.image_index)
        total += self.from_sentence(text.sentence)[:, None]
        if self.context is not None:
            context, word_attention, adjacency = self.context(
                as_image(multimodal, size),
                text.words,
                expressions.parents,
                word_mask=text.word_mask,
                return_attention=True,
            )
            total.add_(as_rows(context), alpha=self.length)
            attention = LSCMAttention(word_attention, adjacency)
        return as_image(total.relu_(), size), attention
