"""What every model has in common: encoders, then work per image, then work per expression."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from refseg_fast.encoders import Backbone, FeaturePyramid, TextFeatures
from refseg_fast.errors import InputError
from refseg_fast.models.config import ModelConfig
from refseg_fast.models.presets import SHARED_PRESETS
from refseg_fast.nn.casts import cast_together
from refseg_fast.ops.formulas import widened
from refseg_fast.settings import Settings, merged
from refseg_fast.text.tokenizer import Expressions


class Logits(NamedTuple):
    """What `expression_stage` returns for E expressions, on the model's own grid."""

    mask: Tensor
    """`[E,1,h,w]`, positive on the object."""
    auxiliary: Tensor | None = None
    """`[E,K,h,w]`, from further heads that only the loss reads."""
    attention: Any = None
    """The model's own record of what it attended to, if that was asked for and it has one."""


@dataclass
class NoSettings:
    """This model has no settings of its own."""


class SegmentationModel(nn.Module):
    """The base of VLT, of LSCM and of a model of your own.

    A subclass sets `backbone` and `text`, and writes `image_stage` and `expression_stage`.

    Args:
        config: The model's settings. Those of its `head_config` are `config.head`.
        vocabulary_size: How many token ids there are.
        pretrained: Whether the backbone is to get the weights that the config names.
    """

    head_config: ClassVar[type] = NoSettings
    """The dataclass of its own settings, which becomes `config.head`."""
    section: ClassVar[str] = "head"
    """The name of those settings in flags and files."""
    presets: ClassVar[Mapping[str, Settings]] = {}
    """What it adds to each of the shared presets, in the form of a YAML file."""

    capturable: ClassVar[bool] = False
    """Whether CUDA graphs may replay it: its Python code must do the same for all inputs of one shape. Each
    class says so for itself, as this is not inherited."""

    backbone: Backbone
    text: nn.Module

    def __init__(self, config: ModelConfig, vocabulary_size: int, *, pretrained: bool = False) -> None:
        super().__init__()
        self.config = config

    def forward(
        self,
        images: Tensor | FeaturePyramid,
        tokens: Tensor,
        parents: Tensor,
        image_index: Tensor,
        stride: int = 1,
    ) -> Tensor:
        """From `images [I,3,S,S]`, RGB from 0 to 255, and `Expressions` to logits `[E,K,S,S]`.

        The mask is the first of the K maps. The others are the auxiliary heads', in training mode only.
        With a `stride`, they are that many times smaller. In place of the images, the feature cache gives
        the backbone's features as they are before its dropout.
        """
        logits = self.coarse_logits(images, Expressions(tokens, parents, image_index))
        maps = logits.mask if logits.auxiliary is None else torch.cat([logits.mask, logits.auxiliary], 1)
        return upsample_logits(maps, self.config.image_size // stride)

    def coarse_logits(
        self, images: Tensor | FeaturePyramid, expressions: Expressions, explain: bool = False
    ) -> Logits:
        """The encoders and both stages."""
        with cast_together(self, expressions.tokens):
            if isinstance(images, FeaturePyramid):
                pyramid = self.backbone.dropped(images)
            else:
                pyramid = self.backbone(images)
            features = self.image_stage(pyramid)
            return self.expression_stage(features, self.text(expressions.tokens), expressions, explain)

    def image_stage(self, pyramid: FeaturePyramid) -> Any:
        """The head's work that does not see the text. The result goes to `expression_stage` as it is."""
        raise NotImplementedError(f"{type(self).__name__} needs an image_stage")

    def expression_stage(
        self, features: Any, text: TextFeatures, expressions: Expressions, explain: bool = False
    ) -> Logits:
        """The rest of the head. With `explain`, the result may hold attention maps."""
        raise NotImplementedError(f"{type(self).__name__} needs an expression_stage")

    def place(self, device: torch.device) -> Self:
        """Moves it to the device, in the layout that spares each convolution a copy of its weight.

        On a CPU only a frozen backbone gains enough by that, and torch's pruning refuses such weights.
        """
        if device.type == "cuda" or self.backbone.frozen:
            part: Any = self if device.type == "cuda" else self.backbone
            part.to(memory_format=torch.channels_last)
        return self.to(device)

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    @classmethod
    def preset(cls, name: str, dataset: str | None = None) -> Settings:
        """The defaults of a run, the recipe among them."""
        if name not in SHARED_PRESETS and name not in cls.presets:
            names = ", ".join({**SHARED_PRESETS, **cls.presets})
            raise InputError(f"{cls.__name__} has no preset {name!r}: choose from {names}")
        return merged(SHARED_PRESETS.get(name, {}), cls.presets.get(name, {}))

    @classmethod
    def reads_trees(cls, config: ModelConfig) -> bool:
        """Whether it uses `parents`, for which real data needs spaCy's parser."""
        return False

    @classmethod
    def operator_calls(cls, config: ModelConfig, like: Tensor) -> dict[str, tuple[Tensor, ...]]:
        """Typical inputs of its main operators, of the type and device of `like`, to report their backend."""
        return {}


def upsample_logits(coarse: Tensor, size: int) -> Tensor:
    planes = widened(coarse).contiguous()
    return (
        planes if planes.shape[2:] == (size, size) else F.interpolate(planes, (size, size), mode="bilinear")
    )
