"""The models' three sizes. Their training recipes are in `refseg_fast.training.recipes`."""

from typing import Literal

from refseg_fast.models.config import BackboneConfig, LSCMConfig, ModelConfig, TextConfig, VLTConfig

Preset = Literal["tiny", "small", "paper"]


def model_preset(model: Literal["vlt", "lscm"], preset: Preset) -> ModelConfig:
    if preset == "tiny":
        return ModelConfig(
            model=model,
            image_size=64,
            backbone=BackboneConfig(name="tiny", weights="random", frozen=False),
            text=TextConfig(dimensions=32),
            vlt=VLTConfig(
                channels=64,
                stride=8,
                num_queries=16,
                heads=4,
                feed_forward=128,
                dropout=0,
                maps="dot",
                decoder_channels=16,
            ),
            lscm=LSCMConfig(
                channels=32, out_channels=16, stride=4, output_features="multimodal", unit_variance=True
            ),
        )
    if preset == "small":
        return ModelConfig(
            model=model,
            image_size=256,
            backbone=BackboneConfig(name="resnet18.a1_in1k", dropout=0.4),
            text=TextConfig(dimensions=64),
            vlt=VLTConfig(channels=64, heads=4, feed_forward=128, maps="dot", decoder_channels=32),
            lscm=LSCMConfig(
                channels=64, out_channels=32, stride=16, output_features="multimodal", unit_variance=True
            ),
        )
    if model == "vlt":
        text = TextConfig(max_words=15, vectors="glove", frozen=True)
        return ModelConfig(model=model, image_size=416, backbone=BackboneConfig(name="darknet53"), text=text)
    backbone = BackboneConfig(name="resnet101", output_stride=8)
    return ModelConfig(model=model, image_size=320, backbone=backbone, text=TextConfig(vectors="glove"))
