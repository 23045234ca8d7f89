"""A model of your own on our trainer, data and scoring. Run this file, or name its class:

python -m refseg_fast.train --model examples.own_model.PixelMatch --head.channels 32
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

import refseg_fast
from refseg_fast.encoders import Backbone, FeaturePyramid, TextFeatures, build_text_encoder
from refseg_fast.models import Expressions, Logits, ModelConfig, SegmentationModel
from refseg_fast.scoring import evaluate
from refseg_fast.training import train


@dataclass
class PixelMatchConfig:
    channels: int = 64


class PixelMatch(SegmentationModel):
    """The sentence scales each pixel's features, and two convolutions turn those into a mask."""

    head_config = PixelMatchConfig

    def __init__(self, config: ModelConfig, vocabulary_size: int, *, pretrained: bool = False) -> None:
        super().__init__(config, vocabulary_size)
        width = config.head.channels
        self.backbone = Backbone(
            config.backbone, levels=2, pretrained=pretrained, image_size=config.image_size
        )
        self.text = build_text_encoder(config.text, vocabulary_size, width)
        grid = config.image_size // self.backbone.strides[0]
        self.lateral = nn.Conv2d(self.backbone.channels[0], width, 1)
        self.context = nn.Conv2d(self.backbone.channels[1], width, 1)
        self.positions = nn.Parameter(0.1 * torch.randn(width, grid, grid))
        self.decoder = nn.Sequential(nn.Conv2d(width, width, 3, padding=1), nn.ReLU(), nn.Conv2d(width, 1, 1))

    def image_stage(self, pyramid: FeaturePyramid) -> Tensor:
        fine, coarse = pyramid.levels
        context = nn.functional.interpolate(self.context(coarse), fine.shape[2:])
        return self.lateral(fine) + context + self.positions

    def expression_stage(
        self, features: Tensor, text: TextFeatures, expressions: Expressions, explain: bool = False
    ) -> Logits:
        return Logits(self.decoder(features[expressions.image_index] * text.sentence[:, :, None, None]))


if __name__ == "__main__":
    run = train(model=PixelMatch, recipe={"min_steps": 300, "validations": 1})
    print("Mean IoU:", evaluate(run.folder, model=PixelMatch, split="test")[0]["mean_iou"])
    result = refseg_fast.load(run.folder, model=PixelMatch).predict(run.folder / "example.png", "circle")
    print("Pixels of the circle:", result.masks.sum())
