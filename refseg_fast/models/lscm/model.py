"""LSCM's head: each level of the backbone gets its linguistic context, and then the levels are fused."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from refseg_fast import ops
from refseg_fast.encoders import Backbone, FeaturePyramid, TextFeatures, build_text_encoder
from refseg_fast.models.additions.module import AddedFeatures, Additions
from refseg_fast.models.base import Logits, SegmentationModel
from refseg_fast.models.config import ModelConfig
from refseg_fast.models.lscm.config import LSCMConfig
from refseg_fast.models.lscm.level import Level, LevelFeatures
from refseg_fast.models.lscm.level_fusions import ConcatLevels, GatedLevels
from refseg_fast.models.lscm.presets import PAPER_ON_REFERIT, PRESETS
from refseg_fast.nn import DualPathFusion
from refseg_fast.nn.layers import call
from refseg_fast.ops.inputs import follow_autocast
from refseg_fast.settings import Settings, merged
from refseg_fast.text.tokenizer import Expressions


class LSCMImageFeatures(NamedTuple):
    levels: tuple[LevelFeatures, ...]
    added: AddedFeatures | None = None


class LSCM(SegmentationModel):
    """Linguistic structure guided context modelling, of Hui et al. (ECCV 2020).

    Unlike `VLT`, it reads `parents`. In training mode, each level adds an auxiliary map to the result.
    `config.head` is an `LSCMConfig`.
    """

    head_config = LSCMConfig
    section = "lscm"
    presets = PRESETS
    capturable = True

    def __init__(self, config: ModelConfig, vocabulary_size: int, *, pretrained: bool = False) -> None:
        super().__init__(config, vocabulary_size)
        lscm: LSCMConfig = config.head
        self.backbone = Backbone(
            config.backbone,
            lscm.levels,
            pretrained=pretrained,
            image_size=config.image_size,
            aligned_with=config.aligned_with,
        )
        self.text = build_text_encoder(config.text, vocabulary_size, lscm.channels, "lstm")
        shapes = zip(self.backbone.channels, self.backbone.strides, strict=True)
        self.levels: Any = nn.ModuleList(Level(config, channels, stride) for channels, stride in shapes)
        self.head = nn.Conv2d(lscm.out_channels, 1, 3, padding=1)
        grid = config.image_size // lscm.stride
        self.additions = Additions.of(config.additions, self.backbone, grid, lscm.channels)
        if lscm.levels == 1:
            return
        self.level_heads = nn.ModuleList(nn.Conv2d(lscm.out_channels, 1, 3, padding=1) for _ in self.levels)
        self.level_fusion: nn.Module
        if lscm.level_fusion == "dual_path":
            self.level_fusion = DualPathFusion(lscm.out_channels)
        else:
            fusion = ConcatLevels if lscm.level_fusion == "concat" else GatedLevels
            self.level_fusion = fusion(lscm.out_channels, lscm.levels)

    @classmethod
    def preset(cls, name: str, dataset: str | None = None) -> Settings:
        on_referit = name == "paper" and str(dataset).lower() == "referit"
        return merged(super().preset(name), PAPER_ON_REFERIT if on_referit else {})

    @classmethod
    def reads_trees(cls, config: ModelConfig) -> bool:
        return config.head.context

    @classmethod
    def operator_calls(cls, config: ModelConfig, like: Tensor) -> dict[str, tuple[Tensor, ...]]:
        words = like.new_empty(1, config.text.max_words, config.head.channels)
        return {
            "gather": (words, words),
            "propagate": (words, words, words),
            "distribute": (words.float(), words),
        }

    def image_stage(self, pyramid: FeaturePyramid) -> LSCMImageFeatures:
        levels = (level.image_stage(maps) for level, maps in zip(self.levels, pyramid.levels, strict=True))
        return LSCMImageFeatures(
            tuple(levels), self.additions.image_stage(pyramid) if self.additions else None
        )

    def expression_stage(
        self, features: LSCMImageFeatures, text: TextFeatures, expressions: Expressions, explain: bool = False
    ) -> Logits:
        head = functools.partial(self._head, features.levels, text, expressions, explain)
        return (
            self.additions(head, features.added, text, expressions.image_index) if self.additions else head()
        )

    def _head(
        self,
        features: tuple[LevelFeatures, ...],
        text: TextFeatures,
        expressions: Expressions,
        explain: bool,
        hints: Tensor | None = None,
    ) -> Logits:
        length = self.config.head.feature_length
        (words,) = follow_autocast(ops.unit_length(text.words, length=length))
        sentence = ops.unit_length(text.sentence[None], length=length)[0]
        text = TextFeatures(words, sentence, text.word_mask)
        results = [
            level(own, text, expressions, explain, hints)
            for level, own in zip(self.levels, features, strict=True)
        ]
        outputs, deepest_attention = [output for output, _ in results], results[-1][1]
        if self.config.head.levels == 1:
            return Logits(call(self.head, outputs[0]), attention=deepest_attention)
        mask, auxiliary = call(self.head, self.level_fusion(outputs)), None
        if self.training:
            auxiliary = torch.cat(
                [call(head, y) for head, y in zip(self.level_heads, outputs, strict=True)], 1
            )
        return Logits(mask, auxiliary, deepest_attention)
