"""The one way from text to a model's input. A checkpoint stores its tokenizer."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from refseg_fast.errors import InputError
from refseg_fast.text.parsers import TOKENS, Sentence, clean_text, parse, parse_by_rules
from refseg_fast.text.piece_vocabulary import PieceVocabulary
from refseg_fast.text.vocabulary import Vocabulary, WordVocabulary


class Expressions(NamedTuple):
    """A model's arguments after the images."""

    tokens: Tensor
    """`[E,T]` ids, padded on the right."""
    parents: Tensor
    """`[E,T]`, each token's parent."""
    image_index: Tensor
    """`[E]`, each expression's image."""


class Tokens(NamedTuple):
    """E sentences, padded on the right to T tokens."""

    ids: Tensor
    mask: Tensor
    """bool, false on padding."""
    parents: Tensor
    """A root's parent is itself or -1."""
    spans: Tensor
    """`[E,T,2]`: each token's start and end in the text as `clean_text` leaves it. Padding's are 0."""

    def on_images(self, image_index: Sequence[int]) -> Expressions:
        return Expressions(self.ids, self.parents, torch.tensor(image_index))


@dataclass(frozen=True)
class Phrase:
    """A user's text, parsed, with what the model will miss of it."""

    text: str
    sentence: Sentence
    read_words: list[str]
    cut_words: list[str]
    """Those past the word limit."""
    unknown_words: list[str]

    @property
    def notes(self) -> list[str]:
        notes = []
        if self.unknown_words:
            unknown = ", ".join(self.unknown_words)
            notes.append(f'"{self.text}" has words that the model does not know: {unknown}')
        if self.cut_words:
            notes.append(f'"{self.text}" is cut to its first {len(self.read_words)} words')
        return notes


@dataclass(frozen=True)
class Tokenizer:
    parser: str
    """Which of `refseg_fast.text.parsers` makes the words and trees."""
    vocabulary: Vocabulary
    max_words: int
    """The most tokens that a model gets of one sentence."""

    @property
    def has_pieces(self) -> bool:
        """Whether its tokens are a pretrained encoder's, and so not always whole words."""
        return isinstance(self.vocabulary, PieceVocabulary)

    def __call__(self, texts: str | Sequence[str]) -> Tokens:
        return self.encode([phrase.sentence for phrase in self.read(texts)])

    def read(self, texts: str | Sequence[str]) -> list[Phrase]:
        texts = [texts] if isinstance(texts, str) else list(texts)
        if not texts or not all(isinstance(text, str) for text in texts):
            raise InputError("texts must be a string, or a list of one or more strings")
        cleaned = [clean_text(text) for text in texts]
        if "" in cleaned:
            raise InputError(f"phrase {cleaned.index('') + 1} is blank: say what to segment")
        if self.has_pieces and self.parser == TOKENS:
            # Pieces are cut from the text itself. Words serve only the notes, and spaCy is slow to load.
            sentences: Iterable[Sentence] = (parse_by_rules(text)._replace(parents=[]) for text in cleaned)
        else:
            sentences = parse(self.parser, cleaned)
        return [self._phrase(*pair) for pair in zip(texts, sentences, strict=True)]

    def _phrase(self, text: str, sentence: Sentence) -> Phrase:
        # A word that is read only in part counts as cut.
        past_the_limit = self.vocabulary.pieces(sentence).spans[self.max_words :]
        count = sum(not past_the_limit or end <= past_the_limit[0][0] for _, end in sentence.spans())
        read, cut = list(sentence.words[:count]), list(sentence.words[count:])
        return Phrase(text, sentence, read, cut, [w for w in dict.fromkeys(read) if w not in self.vocabulary])

    def encode(self, sentences: Sequence[Sentence], *, full_width: bool = False) -> Tokens:
        """Pads to the longest sentence, or with `full_width` to the limit."""
        rows = [self.vocabulary.pieces(sentence) for sentence in sentences]
        width = self.max_words if full_width else min(self.max_words, max(len(row.ids) for row in rows))
        ids = _padded([row.ids for row in rows], width, self.vocabulary.padding)
        mask = _padded([[True] * len(row.ids) for row in rows], width, False)
        # A token whose parent is cut off becomes a root.
        parents = _padded([[p if p < width else -1 for p in row.parents] for row in rows], width, -1)
        return Tokens(ids, mask, parents, _padded([row.spans for row in rows], width, (0, 0)))

    def stored(self) -> dict[str, Any]:
        """Its entries in a checkpoint. The word limit is among the model's settings there."""
        if isinstance(self.vocabulary, PieceVocabulary):
            return {"vocabulary": [], "pieces": self.vocabulary.definition, "parser": self.parser}
        if not isinstance(self.vocabulary, WordVocabulary):
            raise TypeError(f"checkpoints have no stored form for a {type(self.vocabulary).__name__}")
        return {"vocabulary": self.vocabulary.words, "parser": self.parser}

    @classmethod
    def restore(cls, stored: dict[str, Any], max_words: int) -> "Tokenizer":
        if "pieces" in stored:
            return cls(stored["parser"], PieceVocabulary(stored["pieces"]), max_words)
        return cls(stored["parser"], WordVocabulary(stored["vocabulary"]), max_words)


def _padded(rows: Sequence[list[Any]], width: int, filler: Any) -> Tensor:
    return torch.from_numpy(np.array([row[:width] + [filler] * (width - len(row)) for row in rows]))
