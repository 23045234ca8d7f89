"""`parents` for `LinguisticContext` in your own model, over words or over a sub-word tokenizer's tokens."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from refseg_fast.text import parsers


def word_parents(sentences: Sequence[str]) -> tuple[list[list[str]], Tensor, Tensor]:
    """Each sentence's words, and `parents` and `word_mask`, `[B,T]`, padded on the right."""
    parsed = list(
        parsers.parse(parsers.TREES, (" ".join(sentence.split()) for sentence in _listed(sentences)))
    )
    parents = torch.full((len(parsed), max((len(sentence.words) for sentence in parsed), default=0)), -1)
    for row, (_, words, tree) in zip(parents, parsed, strict=True):
        row[: len(words)] = torch.tensor(tree)
    return [list(sentence.words) for sentence in parsed], parents, parents >= 0


def token_parents(sentences: Sequence[str], offsets: Any) -> Tensor:
    """`parents [B,T]` for a tokenizer's tokens, given their character spans `[B,T,2]` in the sentences.

    That is the `offset_mapping` of Hugging Face's tokenizers. A word's first token takes the word's place in
    the tree, and its other tokens hang from that one. Special tokens and padding, whose spans are empty, are
    roots. A word whose parent was truncated away hangs from its nearest remaining ancestor.
    """
    spans = torch.as_tensor(offsets)
    if spans.dim() != 3 or spans.shape[::2] != (len(_listed(sentences)), 2):
        raise ValueError(
            f"expected offsets [{len(sentences)},T,2], one span per token, got {list(spans.shape)}"
        )
    documents = parsers.spacy_pipeline(parsers.TREES).pipe(sentences)
    rows = [_aligned(document, row) for document, row in zip(documents, spans.tolist(), strict=True)]
    return torch.tensor(rows, dtype=torch.int64, device=spans.device)


def _listed(sentences: Sequence[str]) -> Sequence[str]:
    if isinstance(sentences, str):
        raise TypeError("expected a list of sentences, not one string")
    return sentences


def _aligned(document: Any, spans: list[list[int]]) -> list[int]:
    if any(end > len(document.text) for _, end in spans):
        raise ValueError(
            f"the offsets reach past the end of {document.text!r}: pass the very text that was tokenized"
        )
    covered = [
        [
            word
            for word in document
            if not word.is_space and max(start, word.idx) < min(end, word.idx + len(word))
        ]
        for start, end in spans
    ]
    first_token: dict[int, int] = {}
    for token, words in enumerate(covered):
        for word in words:
            first_token.setdefault(word.i, token)
    parents = []
    for token, words in enumerate(covered):
        if own := [word for word in words if first_token[word.i] == token]:
            # A token may start several words. Following the highest of them cannot make a cycle.
            ancestors = min((list(word.ancestors) for word in own), key=len)
            parents.append(next((first_token[word.i] for word in ancestors if word.i in first_token), -1))
        else:
            parents.append(first_token[words[0].i] if words else -1)
    return parents
