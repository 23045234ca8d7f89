import math
from dataclasses import dataclass
from typing import Literal

from refseg_fast.errors import InputError
from refseg_fast.settings import require_at_least, require_at_most


@dataclass(kw_only=True)
class LSCMConfig:
    """LSCM's layers.

    Attributes:
        channels: The width of the vision, language and multimodal features.
        out_channels: The width of each level's output and of the level fusion.
        stride: Pixels of the input per cell of the grid.
        levels: How many of the backbone's last levels are used.
        fusion: How vision and language are joined.
        context: Whether the linguistic context module is used.
        graph_layers: How many graph convolutions, or "adaptive" for each tree's depth.
        alpha: The weight of a pair of words that the tree does not join.
        output_features: What joins the context in the output: V as in the paper, or M as in the release.
        level_fusion: How the levels are joined.
        unit_variance: Normalises features to length sqrt(channels), not to 1.
    """

    channels: int = 1000
    out_channels: int = 500
    stride: int = 8
    levels: int = 4
    fusion: Literal["mutan", "concat"] = "mutan"
    context: bool = True
    graph_layers: int | Literal["adaptive"] = 1
    alpha: float = 0.1
    output_features: Literal["vision", "multimodal"] = "vision"
    level_fusion: Literal["dual_path", "concat", "gated"] = "dual_path"
    unit_variance: bool = False

    def __post_init__(self) -> None:
        require_at_least(1, self, "lscm.", "channels", "out_channels", "stride", "levels")
        require_at_least(0, self, "lscm.", "graph_layers")
        require_at_most(1000, self, "lscm.", "graph_layers")
        if not math.isfinite(self.alpha):
            raise InputError(f"lscm.alpha must be a finite number, not {self.alpha}")

    @property
    def feature_length(self) -> float:
        return self.channels**0.5 if self.unit_variance else 1.0

    @property
    def unused(self) -> dict[str, str]:
        """The settings that do nothing beside these, each with the cause."""
        unused: dict[str, str] = {}
        if self.levels == 1:
            unused |= dict.fromkeys(["lscm.level_fusion", "recipe.level_weight"], "with lscm.levels 1")
        if self.graph_layers == 0:
            unused["lscm.alpha"] = "with lscm.graph_layers 0"
        if not self.context:
            for name in ("alpha", "graph_layers", "output_features"):
                unused[f"lscm.{name}"] = "with lscm.context false"
        return unused
