"""A pretrained text encoder's own way of cutting a sentence."""

import json
from typing import Any

from refseg_fast.errors import InputError
from refseg_fast.text.parsers import Sentence
from refseg_fast.text.piece_trees import piece_parents
from refseg_fast.text.vocabulary import PADDING, Pieces

FIRST_PIECE = 1
"""Added to the tokenizer's ids, as its 0 may be a real piece, and ours is padding."""


class PieceVocabulary:
    """`definition` is a tokenizer.json's text. The encoder adds the special tokens and its own padding."""

    padding = PADDING

    def __init__(self, definition: str) -> None:
        import tokenizers

        try:
            self._tokenizer = tokenizers.Tokenizer.from_str(definition)
        except Exception as error:  # The library raises nothing more specific.
            raise InputError(f"the text encoder's tokenizer cannot be read ({error}): get it again") from None
        self.definition = definition
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()
        # A phrase that spells a special token is text like any other.
        self._tokenizer.encode_special_tokens = True
        model = json.loads(definition)["model"]
        self._unknown = self.id_of(model["unk_token"]) if model.get("unk_token") else model.get("unk_id")
        if model.get("dropout"):
            self._tokenizer.model.dropout = None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.definition,)

    def __len__(self) -> int:
        return FIRST_PIECE + self._tokenizer.get_vocab_size()

    def __contains__(self, word: str) -> bool:
        return self._unknown not in self._tokenizer.encode(word, add_special_tokens=False).ids

    def id_of(self, token: str) -> int | None:
        """The tokenizer's own."""
        return self._tokenizer.token_to_id(token)

    def special_tokens(self) -> tuple[list[int], list[int]]:
        """The tokenizer's own ids of what it puts before a sentence, and after it."""
        encoded = self._tokenizer.encode("a")
        inside = [position for position, sequence in enumerate(encoded.sequence_ids) if sequence is not None]
        return encoded.ids[: inside[0]], encoded.ids[inside[-1] + 1 :]

    def pieces(self, sentence: Sentence) -> Pieces:
        text = sentence.text
        encoded = self._tokenizer.encode(text, add_special_tokens=False)
        ids, spans = encoded.ids, [_in_a_word(text, *span) for span in encoded.offsets]
        if not ids:  # SigLIP's tokenizer drops punctuation.
            ids, spans = [self._unknown or 0], [(0, len(text))]
        parents = piece_parents(sentence.spans(), sentence.parents, spans) if len(sentence.parents) else []
        return Pieces([FIRST_PIECE + number for number in ids], parents, spans)


def _in_a_word(text: str, start: int, end: int) -> tuple[int, int]:
    """Some tokenizers count the space before a word as its first piece, or as a part of that."""
    while text[start : start + 1] == " ":
        start += 1
    return start, min(max(end, start + 1), len(text))
