"""The complete models, and what a model of your own needs."""

from refseg_fast.models.base import Logits, SegmentationModel
from refseg_fast.models.config import ModelConfig
from refseg_fast.models.registry import LSCM, VLT, build_model, model_preset
from refseg_fast.text.tokenizer import Expressions

__all__ = [
    "LSCM",
    "VLT",
    "Expressions",
    "Logits",
    "ModelConfig",
    "SegmentationModel",
    "build_model",
    "model_preset",
]
