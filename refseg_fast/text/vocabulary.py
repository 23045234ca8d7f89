"""What turns a sentence into ids: the training set's words, or anything else with the same three methods."""

from collections.abc import Iterable
from typing import NamedTuple, Protocol

from refseg_fast.text.parsers import Sentence

PADDING, UNKNOWN, FIRST_WORD = 0, 1, 2


class Pieces(NamedTuple):
    """A sentence as a vocabulary cuts it: into words, or into a pretrained model's parts of words."""

    ids: list[int]
    parents: list[int]
    """Empty if the parser makes no trees."""
    spans: list[tuple[int, int]]
    """Where each lies in the sentence's text."""


class Vocabulary(Protocol):
    padding: int

    def __len__(self) -> int: ...

    def __contains__(self, word: str) -> bool: ...

    def pieces(self, sentence: Sentence) -> Pieces: ...


class WordVocabulary:
    """Numbers words from 2 on: 0 is padding, and 1 any unknown word."""

    padding = PADDING

    def __init__(self, words: Iterable[str]) -> None:
        self.words = list(dict.fromkeys(words))
        self.index = {word: number for number, word in enumerate(self.words, FIRST_WORD)}

    def __len__(self) -> int:
        return FIRST_WORD + len(self.words)

    def __contains__(self, word: str) -> bool:
        return word in self.index

    def pieces(self, sentence: Sentence) -> Pieces:
        ids = [self.index.get(word, UNKNOWN) for word in sentence.words]
        return Pieces(ids, list(sentence.parents), sentence.spans())
