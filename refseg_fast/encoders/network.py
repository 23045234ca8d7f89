"""What an image network is built from, and what it hands to the backbone."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor, nn

from refseg_fast.settings import require_at_least, require_probability


@dataclass(kw_only=True)
class BackboneConfig:
    """The image encoder.

    Attributes:
        name: A timm model with feature maps, or "tiny".
        weights: "pretrained" (downloaded by timm), "random", or the path of a weights file.
        frozen: Whether it stays as it is, in eval mode.
        dropout: The share of its feature channels that training drops.
        output_stride: Dilates the deeper levels to this stride, in backbones that can.
    """

    name: str = "resnet18.a1_in1k"
    weights: str = "pretrained"
    frozen: bool = True
    dropout: float = 0.0
    output_stride: int | None = None

    def __post_init__(self) -> None:
        require_probability("backbone.dropout", self.dropout)
        require_at_least(1, self, "backbone.", "output_stride")


class ImageNetwork(NamedTuple):
    module: nn.Module
    """From normalised images to a list of feature maps `[I,C,H,W]`, shallowest first."""
    channels: Sequence[int]
    strides: Sequence[int]
    mean: Sequence[float]
    """With `std`, the normalisation that it expects of RGB from 0 to 1."""
    std: Sequence[float]


def misfit_weights(found: dict[str, Tensor], wanted: dict[str, Tensor]) -> list[str]:
    """The names that are missing or extra, or else those of another shape."""
    return sorted(found.keys() ^ wanted.keys()) or [
        key for key in wanted if found[key].shape != wanted[key].shape
    ]
