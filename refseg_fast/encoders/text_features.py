"""What a text encoder is built from, and what it returns."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from refseg_fast.encoders.sources import absolute_name, names_a_source
from refseg_fast.settings import require_at_least


@dataclass(kw_only=True)
class TextConfig:
    """The text encoder.

    Attributes:
        encoder: gru, lstm, a pretrained model on the hub as OWNER/NAME, or a folder that holds one. By
            default, the model's own.
        max_words: Longer expressions are cut to this, and counted. A pretrained encoder counts its pieces.
        vectors: "random", "glove" (840B, downloaded once), a text or zip file, or "spacy:PIPELINE".
        dimensions: The width of a word vector. Pretrained vectors bring their own.
        frozen: Whether the word vectors, or the pretrained encoder, stay as they are. By default, the
            encoder does and vectors do not.
        common_words: How many of a vector file's first words, its commonest, to keep beside the dataset's.
        recurrent: A GRU reads a pretrained encoder's own piece vectors, and adds to its states. It learns
            what such an encoder blurs, such as "left" and "right".
    """

    encoder: str | None = None
    max_words: int = 20
    vectors: str = "random"
    dimensions: int = 300
    frozen: bool | None = None
    common_words: int = 20_000
    recurrent: bool = False

    def __post_init__(self) -> None:
        require_at_least(1, self, "text.", "max_words", "dimensions")
        require_at_least(0, self, "text.", "common_words")
        self.encoder = self.encoder and absolute_name(self.encoder, "text.encoder")
        if self.frozen is None:
            self.frozen = self.is_pretrained

    @property
    def is_pretrained(self) -> bool:
        return names_a_source(self.encoder or "")


class TextFeatures(NamedTuple):
    """What every text encoder makes of tokens `[E,T]`."""

    words: Tensor
    """`[E,T,C]`."""
    sentence: Tensor
    """`[E,C]`."""
    word_mask: Tensor
    """bool `[E,T]`, false on padding."""
    embedding: Tensor | None = None
    """`[E,D]`: a pretrained encoder's own vector of the sentence."""
