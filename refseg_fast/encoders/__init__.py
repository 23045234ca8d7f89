"""Image and text encoders. A model holds one of each, and its head sees their results alone."""

from refseg_fast.encoders.backbone import Backbone, FeaturePyramid
from refseg_fast.encoders.network import BackboneConfig
from refseg_fast.encoders.text import build_text_encoder
from refseg_fast.encoders.text_features import TextConfig, TextFeatures

__all__ = ["Backbone", "BackboneConfig", "FeaturePyramid", "TextConfig", "TextFeatures", "build_text_encoder"]
