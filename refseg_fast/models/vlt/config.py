from dataclasses import dataclass
from typing import Literal

from refseg_fast.errors import InputError
from refseg_fast.settings import require_at_least, require_at_most, require_probability


@dataclass(kw_only=True)
class VLTConfig:
    """VLT's layers.

    Attributes:
        channels: The width of the image features, the words and the queries.
        stride: Pixels of the input per cell of the grid.
        num_queries: How many queries are generated or learned.
        queries: Where the queries come from: the query generation module, the words, or learned vectors.
        balance: Whether the query balance module is used.
        attention: False puts seven 3x3 convolutions in place of all the attention parts.
        layers: How many layers the transformer's encoder has, and its decoder.
        heads: How many attention heads the transformer has.
        feed_forward: The width of the transformer's feed-forward layers.
        dropout: The dropout on each transformer sub-layer's output.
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

    def __post_init__(self) -> None:
        widths = ("channels", "feed_forward", "decoder_channels")
        require_at_least(1, self, "vlt.", *widths, "stride", "num_queries", "layers", "heads")
        require_at_most(1000, self, "vlt.", "layers")
        require_probability("vlt.dropout", self.dropout)
        if self.channels % 4 or (self.attention and self.channels % self.heads):
            raise InputError(f"vlt.channels must be a multiple of 4 and of vlt.heads ({self.heads})")

    @property
    def unused(self) -> dict[str, str]:
        """The settings that do nothing beside these, each with the cause."""
        unused = {"recipe.level_weight": "to VLT, which has no auxiliary heads"}
        if self.queries == "words":
            unused["vlt.num_queries"] = "with vlt.queries words"
        if not self.attention:
            names = "num_queries queries balance layers heads feed_forward dropout maps"
            unused |= {f"vlt.{name}": "with vlt.attention false" for name in names.split()}
        return unused
