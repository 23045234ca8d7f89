"""The complete models."""

from refseg_fast.models.base import Expressions, SegmentationModel
from refseg_fast.models.config import ModelConfig
from refseg_fast.models.lscm import LSCM
from refseg_fast.models.presets import model_preset
from refseg_fast.models.vlt import VLT

__all__ = ["LSCM", "VLT", "Expressions", "ModelConfig", "SegmentationModel", "build_model", "model_preset"]


def build_model(config: ModelConfig, vocabulary_size: int, *, pretrained: bool = False) -> SegmentationModel:
    """A new model. The backbone gets the weights that the config names only if `pretrained`."""
    return {"vlt": VLT, "lscm": LSCM}[config.model](config, vocabulary_size, pretrained=pretrained)
