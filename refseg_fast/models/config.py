"""What defines a model. A checkpoint stores it, and `train` turns each field into a flag."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any, Literal

from refseg_fast.errors import InputError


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


@dataclass(kw_only=True)
class TextConfig:
    """The words.

    Attributes:
        max_words: Longer expressions are cut to this, and counted.
        vectors: "random", "glove" (840B, downloaded once), a text or zip file, or "spacy:PIPELINE".
        dimensions: Of a word vector. Pretrained vectors bring their own.
        frozen: Whether the word vectors stay as they are.
        common_words: Pretrained vectors' most frequent words to keep beside the training set's.
    """

    max_words: int = 20
    vectors: str = "random"
    dimensions: int = 300
    frozen: bool = False
    common_words: int = 20_000


@dataclass(kw_only=True)
class VLTConfig:
    """VLT's layers.

    Attributes:
        channels: The width C.
        stride: Pixels of the input per cell of the grid.
        num_queries: How many queries are generated or learned.
        queries: From the query generation module, the words themselves, or fixed learned vectors.
        balance: Whether the query balance module is used.
        attention: False puts seven 3x3 convolutions in place of all the attention parts.
        layers: Of the transformer's encoder, and of its decoder.
        heads: Of the transformer.
        feed_forward: The width of the transformer's feed-forward layers.
        dropout: On each transformer sub-layer's output.
        maps: How a response becomes a map: by a linear layer, or by its product with the encoder's memory.
        decoder_channels: The mask decoder's width.
    """

    channels: int = 256
    stride: int = 16
    num_queries: int = 16
    queries: Literal["generated", "words", "learned"] = "generated"
    balance: bool = True
    attention: bool = True
    layers: int = 2
    heads: int = 8
    feed_forward: int = 256
    dropout: float = 0.1
    maps: Literal["linear", "dot"] = "linear"
    decoder_channels: int = 256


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


@dataclass(kw_only=True)
class ModelConfig:
    """A model.

    Attributes:
        model: The architecture.
        image_size: Images keep their aspect ratio and are padded to a square of this side.
    """

    model: Literal["vlt", "lscm"] = "vlt"
    image_size: int = 256
    backbone: BackboneConfig = field(default_factory=BackboneConfig)
    text: TextConfig = field(default_factory=TextConfig)
    vlt: VLTConfig = field(default_factory=VLTConfig)
    lscm: LSCMConfig = field(default_factory=LSCMConfig)

    def __post_init__(self) -> None:
        layers = self.vlt if self.model == "vlt" else self.lscm
        for prefix, section in ((self.model, layers), ("text", self.text)):
            for name, value in vars(section).items():
                least = 0 if name in ("graph_layers", "common_words") else 1
                if type(value) is int and value < least and name not in ("alpha", "dropout"):
                    raise InputError(f"{prefix}.{name} must be at least {least}, not {value}")
        if self.image_size < 32 or self.image_size % layers.stride:
            raise InputError(
                f"image_size must be at least 32 and a multiple of {self.model}.stride ({layers.stride})"
            )
        if self.model == "vlt" and (self.vlt.channels % self.vlt.heads or self.vlt.channels % 4):
            raise InputError(f"vlt.channels must be a multiple of 4 and of vlt.heads ({self.vlt.heads})")
        for name, share in (("vlt", self.vlt.dropout), ("backbone", self.backbone.dropout)):
            if not 0 <= share < 1:
                raise InputError(f"{name}.dropout must be from 0 to below 1, not {share}")

    def model_fields(self) -> dict[str, Any]:
        """This class's own fields as plain data, without those of a subclass."""
        everything = dataclasses.asdict(self)
        return {entry.name: everything[entry.name] for entry in dataclasses.fields(ModelConfig)}


def from_fields(cls: Any, values: dict[str, Any]) -> Any:
    """The inverse of `dataclasses.asdict`."""
    types: dict[str, Any] = {entry.name: entry.type for entry in dataclasses.fields(cls)}
    nested = {
        name: from_fields(types[name], value) for name, value in values.items() if isinstance(value, dict)
    }
    return cls(**values | nested)
