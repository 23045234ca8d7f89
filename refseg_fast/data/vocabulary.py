from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from refseg_fast.data.records import Sentence
from refseg_fast.models.text_encoders import PADDING, UNKNOWN

FIRST_WORD = UNKNOWN + 1


class Vocabulary:
    """Numbers words from 2 on: 0 is padding, and 1 any unknown word."""

    def __init__(self, words: Iterable[str]) -> None:
        self.words = list(dict.fromkeys(words))
        self.index = {word: number for number, word in enumerate(self.words, FIRST_WORD)}

    def __len__(self) -> int:
        return FIRST_WORD + len(self.words)

    def encode(
        self, sentences: Sequence[Sentence], max_words: int, width: int | None = None
    ) -> tuple[Tensor, Tensor]:
        """Tokens and parents, `[E,T]`, padded to `width` or else to the longest sentence."""
        width = width or min(max_words, max(len(words) for words, _ in sentences))
        tokens = [[self.index.get(word, UNKNOWN) for word in words[:max_words]] for words, _ in sentences]
        # A word whose parent is cut off becomes a root.
        parents = [[p if p < max_words else -1 for p in tree[:max_words]] for _, tree in sentences]
        return _padded(tokens, width, PADDING), _padded(parents, width, -1)


def _padded(rows: list[list[int]], width: int, filler: int) -> Tensor:
    return torch.tensor([row + [filler] * (width - len(row)) for row in rows])
