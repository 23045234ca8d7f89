"""VLT's head: queries generated from the words, a transformer over the pixels, and a mask decoder."""

import functools
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from refseg_fast.encoders import Backbone, FeaturePyramid, TextFeatures, build_text_encoder
from refseg_fast.models.additions.module import AddedFeatures, Additions
from refseg_fast.models.additions.rows import on_grid
from refseg_fast.models.base import Logits, SegmentationModel
from refseg_fast.models.config import ModelConfig
from refseg_fast.models.vlt.config import VLTConfig
from refseg_fast.models.vlt.presets import ON_DATASETS, PRESETS
from refseg_fast.models.vlt.transformer import Layer, sine_positions
from refseg_fast.nn import MaskDecoder, QueryBalance, QueryGeneration
from refseg_fast.nn.conv_block import ConvBlock
from refseg_fast.nn.layers import call, is_plain
from refseg_fast.nn.layout import as_image, as_rows, per_expression, without_padding
from refseg_fast.ops.inputs import follow_autocast
from refseg_fast.settings import Settings, merged
from refseg_fast.text.tokenizer import Expressions


class VLTImageFeatures(NamedTuple):
    pixels: Tensor
    """F_vr with its positions, `[I,N,C]`."""
    guides: Tensor | None
    """The image's part of each generated query, `[I,Q,C]`; or F_vr, if that module is to be called whole."""
    added: AddedFeatures | None = None


class VLTAttention(NamedTuple):
    encoder: Tensor
    """The last encoder layer's self-attention, `[E,N,N]`."""
    word_weights: Tensor | None
    """Each generated query's, `[E,Q,T]`."""
    confidence: Tensor | None
    """The query balance's, `[E,Q]`."""


class VLT(SegmentationModel):
    """The Vision-Language Transformer of Ding et al. (ICCV 2021).

    `build_model` makes a new one, and `refseg_fast.load(path).model` is a trained one. It is called as any
    `SegmentationModel` is, and `config.head` is a `VLTConfig`.
    """

    head_config = VLTConfig
    section = "vlt"
    presets = PRESETS
    capturable = True

    positions: Tensor

    def __init__(self, config: ModelConfig, vocabulary_size: int, *, pretrained: bool = False) -> None:
        super().__init__(config, vocabulary_size)
        vlt: VLTConfig = config.head
        self.grid, width = config.image_size // vlt.stride, vlt.channels
        levels = len(config.backbone.layers or ()) or 3
        self.backbone = Backbone(
            config.backbone,
            levels,
            pretrained=pretrained,
            image_size=config.image_size,
            aligned_with=config.aligned_with,
        )
        self.laterals = nn.ModuleList(ConvBlock(channels, width, 1) for channels in self.backbone.channels)
        self.register_buffer("positions", sine_positions(self.grid, width), persistent=False)
        self.text = build_text_encoder(config.text, vocabulary_size, width, "gru")
        self.additions = Additions.of(config.additions, self.backbone, self.grid, width)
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

    @classmethod
    def preset(cls, name: str, dataset: str | None = None) -> Settings:
        return merged(super().preset(name), ON_DATASETS.get((name, str(dataset).lower()), {}))

    @classmethod
    def operator_calls(cls, config: ModelConfig, like: Tensor) -> dict[str, tuple[Tensor, ...]]:
        words = like.new_empty(1, config.text.max_words, config.head.channels)
        return {"query_attention": (words, words, words)}

    def image_stage(self, pyramid: FeaturePyramid) -> VLTImageFeatures:
        pairs = zip(self.laterals, pyramid.levels, strict=True)
        first, *others = (on_grid(lateral(level), self.grid) for lateral, level in pairs)
        vision = sum(others, first)
        generates = self.config.head.attention and self.config.head.queries == "generated"
        guides = vision if generates else None
        if generates and is_plain(self.query_generation, QueryGeneration):
            guides = self.query_generation.image_stage(vision)
        added = self.additions.image_stage(pyramid) if self.additions else None
        return VLTImageFeatures(as_rows(vision) + self.positions, guides, added)

    def expression_stage(
        self, features: VLTImageFeatures, text: TextFeatures, expressions: Expressions, explain: bool = False
    ) -> Logits:
        head = functools.partial(self._head, features, text, expressions, explain)
        return (
            self.additions(head, features.added, text, expressions.image_index) if self.additions else head()
        )

    def _head(
        self,
        features: VLTImageFeatures,
        text: TextFeatures,
        expressions: Expressions,
        explain: bool,
        hints: Tensor | None = None,
    ) -> Logits:
        vlt: VLTConfig = self.config.head
        pixels = per_expression(features.pixels, expressions.image_index) * text.sentence[:, None]
        if hints is not None:
            pixels = pixels + hints
        if not vlt.attention:
            return Logits(self.mask_decoder(self.convolutions(as_image(pixels, (self.grid, self.grid)))))
        queries, word_weights = self._queries(features, text, expressions.image_index, explain)
        query_mask = text.word_mask if vlt.queries == "words" else None
        memory = last_input = pixels
        for layer in self.encoder:
            last_input, memory = memory, layer(memory)
        responses, confidence, (memory,) = queries, None, follow_autocast(memory)
        for layer in self.decoder:
            responses = layer(responses, memory, query_mask)
        if vlt.balance:
            responses, confidence = self.query_balance(queries, responses, return_confidence=True)
        mask = self.mask_decoder(self._maps(responses, memory, query_mask))
        if not explain:
            return Logits(mask)
        encoder_attention = self.encoder[-1].attention.self_weights(last_input)  # type: ignore[union-attr,operator]
        return Logits(mask, attention=VLTAttention(encoder_attention, word_weights, confidence))

    def _queries(
        self, features: VLTImageFeatures, text: TextFeatures, image_index: Tensor, explain: bool
    ) -> tuple[Tensor, Tensor | None]:
        """With their weights over the words, if they are generated."""
        if features.guides is not None:
            generation, guides = self.query_generation, features.guides
            if is_plain(generation, QueryGeneration):
                return generation.expression_stage(guides, text.words, text.word_mask, image_index)
            options = {"word_mask": text.word_mask, "image_index": image_index, "return_attention": explain}
            generated = generation(guides, text.words, **options)
            return generated if explain else (generated, None)
        if self.config.head.queries == "words":
            return text.words, None
        return self.learned_queries.expand(text.words.shape[0], -1, -1), None

    def _maps(self, responses: Tensor, memory: Tensor, query_mask: Tensor | None) -> Tensor:
        """What the mask decoder reads: one map for each query."""
        if self.config.head.maps == "linear":
            maps = call(self.response_maps, responses).relu()
        else:
            maps = responses @ memory.mT * self.config.head.channels**-0.5
        if query_mask is not None:
            maps = F.pad(without_padding(maps, query_mask), (0, 0, 0, self.map_count - maps.shape[1]))
        return maps.unflatten(2, (self.grid, self.grid))
