"""What an image network is built from, and what it hands to the backbone."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal, NamedTuple

from torch import Tensor, nn

from refseg_fast.encoders.sources import absolute_name
from refseg_fast.errors import InputError
from refseg_fast.settings import require_at_least, require_probability


@dataclass(kw_only=True)
class BackboneConfig:
    """The image encoder.

    Attributes:
        name: A timm model, a model on the hub as OWNER/NAME, a folder that holds one, or "tiny".
        weights: "pretrained", "random", or for a timm model the path of a weights file.
        frozen: Whether it stays as it is, in eval mode.
        dropout: The share of its feature channels that training drops.
        output_stride: Dilates the deeper levels to this stride, in backbones that can.
        channel_order: The order of the colours that the weights expect.
        mean: Subtracted from the colours, which run from 0 to 1, in that order. By default, the model's own.
        std: Divides them after that. By default, the model's own.
        image_size: The side to which images are resized for it, rounded up to whole patches. By default,
            the run's.
        layers: Which layers of a ViT give the levels, counted from 1. By default they are evenly spaced.
    """

    name: str = "resnet18.a1_in1k"
    weights: str = "pretrained"
    frozen: bool = True
    dropout: float = 0.0
    output_stride: int | None = None
    channel_order: Literal["rgb", "bgr"] = "rgb"
    mean: list[float] | None = None
    std: list[float] | None = None
    image_size: int | None = None
    layers: list[int] | None = None

    def __post_init__(self) -> None:
        self.name = absolute_name(self.name, "backbone.name")
        require_at_least(32, self, "backbone.", "image_size")
        if self.layers is not None and not _are_rising(self.layers):
            raise InputError(
                f"backbone.layers must be rising numbers from 1, as [4,8,12], not {self.layers!r}"
            )
        require_probability("backbone.dropout", self.dropout)
        require_at_least(1, self, "backbone.", "output_stride")
        self.mean = _checked_colour("mean", self.mean, lowest=0)
        self.std = _checked_colour("std", self.std, lowest=math.ulp(0))


def _are_rising(layers: Sequence[int]) -> bool:
    are_numbers = isinstance(layers, list | tuple) and all(type(layer) is int for layer in layers)
    return are_numbers and bool(layers) and all(before < after for before, after in pairwise([0, *layers]))


def _checked_colour(name: str, values: Sequence[float] | None, lowest: float) -> list[float] | None:
    if values is None:
        return None
    are_three = isinstance(values, list | tuple) and len(values) == 3
    if not are_three or not all(isinstance(value, int | float) and lowest <= value <= 1 for value in values):
        raise InputError(
            f"backbone.{name} must be three numbers {'above' if lowest else 'from'} 0 and up to 1, "
            f"not {values!r}: divide values for colours from 0 to 255 by 255"
        )
    return [float(value) for value in values]


class ImageNetwork(NamedTuple):
    module: nn.Module
    """From normalised images to a list of feature maps `[I,C,H,W]`, shallowest first."""
    channels: Sequence[int]
    strides: Sequence[int]
    mean: Sequence[float]
    """With `std`, the normalisation that it expects of RGB from 0 to 1."""
    std: Sequence[float]
    side: int | None = None
    """The one size of image that it takes, if it was built for one."""
    chose_layers: bool = False
    """Whether its levels are the `chosen_layers` of a ViT."""


def whole_patches(side: int, patch: int) -> int:
    return -(-side // patch) * patch


def chosen_layers(config: BackboneConfig, levels: int, depth: int) -> list[int]:
    """Counted from 1, for a network whose `depth` layers all have one grid."""
    layers = config.layers or sorted({-(-depth * level // levels) for level in range(1, levels + 1)})
    if layers[-1] > depth:
        raise InputError(f"{config.name} has {depth} layers: choose backbone.layers among those")
    if config.layers and len(layers) != levels:
        raise InputError(f"the model takes {levels} levels: give as many backbone.layers, not {len(layers)}")
    return list(layers)


def misfit_weights(found: dict[str, Tensor], wanted: dict[str, Tensor]) -> list[str]:
    """The names that are missing or extra, or else those of another shape."""
    return sorted(found.keys() ^ wanted.keys()) or [
        key for key in wanted if found[key].shape != wanted[key].shape
    ]
