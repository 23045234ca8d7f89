"""The Vision-Language Transformer (Ding et al., ICCV 2021)."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from refseg_fast.models.backbone import Backbone
from refseg_fast.models.base import Expressions, SegmentationModel
from refseg_fast.models.config import ModelConfig
from refseg_fast.models.text_encoders import GRUEncoder
from refseg_fast.models.transformer import Layer, sine_positions
from refseg_fast.nn import MaskDecoder, QueryBalance, QueryGeneration
from refseg_fast.nn.conv_block import ConvBlock
from refseg_fast.nn.layout import as_image, as_rows, per_expression, without_padding


class VLT(SegmentationModel):
    positions: Tensor

    def __init__(self, config: ModelConfig, vocabulary_size: int, *, pretrained: bool = False) -> None:
        super().__init__()
        self.config, vlt = config, config.vlt
        self.grid, width = config.image_size // vlt.stride, vlt.channels
        self.backbone = Backbone(config.backbone, 3, pretrained=pretrained)
        self.laterals = nn.ModuleList(ConvBlock(channels, width, 1) for channels in self.backbone.channels)
        self.register_buffer("positions", sine_positions(self.grid, width), persistent=False)
        self.text = GRUEncoder(config.text, vocabulary_size, width)
        if not vlt.attention:
            self.convolutions = nn.Sequential(*(ConvBlock(width, width) for _ in range(7)))
            self.mask_decoder = MaskDecoder(width, vlt.decoder_channels)
            return
        if vlt.queries == "generated":
            self.query_generation = QueryGeneration(width, self.grid, vlt.num_queries)
        elif vlt.queries == "learned":
            self.learned_queries = nn.Parameter(torch.randn(vlt.num_queries, width))
        self.encoder = nn.ModuleList(Layer(vlt, reads_memory=False) for _ in range(vlt.layers))
        self.decoder = nn.ModuleList(Layer(vlt, reads_memory=True) for _ in range(vlt.layers))
        if vlt.balance:
            self.query_balance = QueryBalance(width)
        if vlt.maps == "linear":
            self.response_maps = nn.Linear(width, self.grid**2)
        self.map_count = config.text.max_words if vlt.queries == "words" else vlt.num_queries
        self.mask_decoder = MaskDecoder(self.map_count, vlt.decoder_channels)

    def vision_features(self, images: Tensor) -> Tensor:
        """F_vr."""
        levels = [lateral(level) for lateral, level in zip(self.laterals, self.backbone(images), strict=True)]
        first, second, third = (self._on_grid(level) for level in levels)
        return first + second + third

    def _on_grid(self, level: Tensor) -> Tensor:
        if level.shape[-1] == self.grid:
            return level
        if level.shape[-1] > self.grid:
            return F.adaptive_avg_pool2d(level, self.grid)
        return F.interpolate(level, (self.grid, self.grid), mode="bilinear")

    def image_stage(self, images: Tensor) -> list[Tensor]:
        vision = self.vision_features(images)
        features = [as_rows(vision) + self.positions]
        if self.config.vlt.attention and self.config.vlt.queries == "generated":
            features.append(self.query_generation.image_stage(vision))
        return features

    def expression_stage(
        self, features: list[Tensor], expressions: Expressions, seen: dict[str, Tensor] | None = None
    ) -> Tensor:
        words, state, word_mask = self.text(expressions.tokens)
        pixels = per_expression(features[0], expressions.image_index) * state[:, None]
        queries = None
        if len(features) > 1:
            queries, weights = self.query_generation.expression_stage(
                features[1], words, word_mask, expressions.image_index
            )
            if seen is not None:
                seen["word_weights"] = weights
        return self.mask_decoder(self.response_to(pixels, queries, words, word_mask, seen))

    def response_to(
        self,
        pixels: Tensor,
        queries: Tensor | None,
        words: Tensor,
        word_mask: Tensor,
        seen: dict[str, Tensor] | None = None,
    ) -> Tensor:
        """The maps that the mask decoder reads. `queries` are the generated ones, if the model has those."""
        vlt, size = self.config.vlt, (self.grid, self.grid)
        if not vlt.attention:
            return self.convolutions(as_image(pixels, size))
        query_mask = word_mask if vlt.queries == "words" else None
        if queries is None:
            queries = words if vlt.queries == "words" else self.learned_queries.expand(len(words), -1, -1)
        memory = pixels
        for layer in self.encoder:
            if seen is not None:
                seen["encoder_attention"] = layer.attention.self_weights(memory)  # type: ignore[union-attr,operator]
            memory = layer(memory)
        responses = queries
        for layer in self.decoder:
            responses = layer(responses, memory, query_mask)
        if vlt.balance:
            responses, confidence = self.query_balance(queries, responses, return_confidence=True)
            if seen is not None:
                seen["confidence"] = confidence
        if vlt.maps == "linear":
            maps = self.response_maps(responses).relu()
        else:
            maps = responses @ memory.mT * vlt.channels**-0.5
        if query_mask is not None:
            maps = F.pad(without_padding(maps, query_mask), (0, 0, 0, self.map_count - maps.shape[1]))
        return maps.unflatten(2, size)
