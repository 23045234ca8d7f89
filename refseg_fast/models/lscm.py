"""Linguistic Structure guided Context Modeling (Hui et al., ECCV 2020)."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from refseg_fast.models.backbone import Backbone
from refseg_fast.models.base import Expressions, SegmentationModel
from refseg_fast.models.config import ModelConfig
from refseg_fast.models.level_fusions import ConcatLevels, GatedLevels
from refseg_fast.models.text_encoders import LSTMEncoder
from refseg_fast.nn import DualPathFusion, LinguisticContext, MutanFusion
from refseg_fast.nn.layout import as_image, as_rows, per_expression, project
from refseg_fast.ops.formulas import unit_length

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


def feature_length(config: ModelConfig) -> float:
    return config.lscm.channels**0.5 if config.lscm.unit_variance else 1.0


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
        lscm, width = config.lscm, config.lscm.channels
        self.grid, self.length = config.image_size // lscm.stride, feature_length(config)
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

    def image_stage(self, level: Tensor) -> list[Tensor]:
        vision = unit_length(as_rows(self.vision_features(level)))
        vision = vision if self.length == 1 else vision * self.length
        located = torch.cat([vision, self.coordinates.to(vision.dtype).expand(len(vision), -1, -1)], 2)
        if self.outputs_multimodal:
            return [self.fusion.image_stage(located)]
        weight = torch.cat([self.from_features.weight, self.from_coordinates.weight], 1)
        return [self.fusion.image_stage(located), project(located, weight)]

    def expression_stage(
        self,
        features: list[Tensor],
        text: tuple[Tensor, Tensor, Tensor],
        expressions: Expressions,
        seen: dict[str, Tensor] | None,
    ) -> Tensor:
        words, sentence, word_mask = text
        size = (self.grid, self.grid)
        multimodal = self.fusion.expression_stage(features[0], sentence, expressions.image_index)
        if self.outputs_multimodal:
            total = project(multimodal, self.from_features.weight) + self.from_coordinates(self.coordinates)
        else:
            total = per_expression(features[1], expressions.image_index)
        total += self.from_sentence(sentence)[:, None]
        if self.context is not None:
            context, attention, adjacency = self.context(
                as_image(multimodal, size),
                words,
                expressions.parents,
                word_mask=word_mask,
                return_attention=True,
            )
            total.add_(as_rows(context), alpha=self.length)
            if seen is not None:
                seen |= {"word_attention": attention} | (
                    {} if adjacency is None else {"adjacency": adjacency}
                )
        return as_image(total.relu_(), size)


class LSCM(SegmentationModel):
    def __init__(self, config: ModelConfig, vocabulary_size: int, *, pretrained: bool = False) -> None:
        super().__init__()
        self.config, lscm = config, config.lscm
        self.backbone = Backbone(config.backbone, lscm.levels, pretrained=pretrained)
        self.text = LSTMEncoder(config.text, vocabulary_size, lscm.channels, feature_length(config))
        shapes = zip(self.backbone.channels, self.backbone.strides, strict=True)
        self.levels: Any = nn.ModuleList(Level(config, channels, stride) for channels, stride in shapes)
        self.head = nn.Conv2d(lscm.out_channels, 1, 3, padding=1)
        if lscm.levels == 1:
            return
        self.level_heads = nn.ModuleList(nn.Conv2d(lscm.out_channels, 1, 3, padding=1) for _ in self.levels)
        self.level_fusion: nn.Module
        if lscm.level_fusion == "dual_path":
            self.level_fusion = DualPathFusion(lscm.out_channels)
        else:
            fusion = ConcatLevels if lscm.level_fusion == "concat" else GatedLevels
            self.level_fusion = fusion(lscm.out_channels, lscm.levels)

    def image_stage(self, images: Tensor) -> list[Tensor]:
        pairs = zip(self.levels, self.backbone(images), strict=True)
        return [feature for level, maps in pairs for feature in level.image_stage(maps)]

    def expression_stage(
        self, features: list[Tensor], expressions: Expressions, seen: dict[str, Tensor] | None = None
    ) -> Tensor:
        text, each = self.text(expressions.tokens), len(features) // len(self.levels)
        # The deepest level is the last to fill `seen`.
        outputs = [
            level.expression_stage(features[index * each : (index + 1) * each], text, expressions, seen)
            for index, level in enumerate(self.levels)
        ]
        return self.logits(outputs)

    def logits(self, outputs: list[Tensor]) -> Tensor:
        if len(outputs) == 1:
            return self.head(outputs[0])
        main = self.head(self.level_fusion(outputs))
        if not self.training:
            return main
        return torch.cat([main, *(head(y) for head, y in zip(self.level_heads, outputs, strict=True))], 1)
