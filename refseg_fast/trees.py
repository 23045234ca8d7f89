"""`parents` for `LinguisticContext` in your own model, over words or over a sub-word tokenizer's tokens."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from refseg_fast.text import parsers
from refseg_fast.text.piece_trees import piece_parents


def word_parents(sentences: Sequence[str]) -> tuple[list[list[str]], Tensor, Tensor]:
    """Each sentence's words, and `parents` and `word_mask`, `[B,T]`, padded on the right.

    It needs spaCy's `en_core_web_sm`. A root is its own parent, and padding has -1.

    Examples:
        >>> from refseg_fast.trees import word_parents
        >>> words, parents, word_mask = word_parents(["the giraffe on the left"])
        >>> words, parents.tolist()
        ([['the', 'giraffe', 'on', 'the', 'left']], [[1, 1, 1, 4, 2]])
    """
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

    Examples:
        >>> from refseg_fast.trees import token_parents
        >>> spans = [(0, 0), (0, 3), (4, 6), (6, 11), (0, 0)]  # [CLS] the gi ##raffe [SEP]
        >>> token_parents(["the giraffe"], [spans]).tolist()
        [[-1, 2, -1, 2, -1]]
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
    words = [(word.idx, word.idx + (0 if word.is_space else len(word))) for word in document]
    return piece_parents(words, [word.head.i for word in document], spans)
