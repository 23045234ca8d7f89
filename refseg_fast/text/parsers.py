"""From text to words and their dependency tree. A model keeps the parser that it was trained with."""

import functools
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from refseg_fast.errors import InputError

RULES, TOKENS, TREES = "rules", "spacy_tokens", "en_core_web_sm"
MAX_CHARACTERS = 2000

_INVISIBLE = dict.fromkeys(map(ord, "\0\u202a\u202c\u200b\u2060\ufeff\u00ad\u200e\u200f"))
_TYPOGRAPHIC = str.maketrans("‘’“”", "''\"\"")
_LINKS = frozenset({"on", "at", "in", "of", "to", "by", "near", "nearest", "closest", "beside", "with"})


class Sentence(NamedTuple):
    text: str
    """As `clean_text` leaves it."""
    words: Sequence[str]
    parents: Sequence[int]
    """Each word's parent, a root's being itself. Empty if the parser makes no trees."""

    def spans(self) -> list[tuple[int, int]]:
        """Each word's start and end in the text."""
        spans, end = [], 0
        for word in self.words:
            start = self.text.index(word, end)
            end = start + len(word)
            spans.append((start, end))
        return spans

    def with_words(self, words: Sequence[str]) -> "Sentence":
        """The same tree and spacing, over as many other words."""
        text = self.text
        for (start, end), word in zip(reversed(self.spans()), reversed(words), strict=True):
            text = text[:start] + word + text[end:]
        return Sentence(text, words, self.parents)


def clean_text(text: str) -> str:
    """Removes what must not matter: letter case, kinds of space and of quote, and a final full stop."""
    if len(text) > MAX_CHARACTERS:
        raise InputError(
            f"a phrase has {len(text):,} characters, and the limit is {MAX_CHARACTERS:,}: shorten it"
        )
    text = unicodedata.normalize("NFKC", text.encode(errors="replace").decode()).casefold()
    return " ".join(text.translate(_INVISIBLE | _TYPOGRAPHIC).split()).rstrip(". 。")


def parse(parser: str, texts: Iterable[str]) -> Iterator[Sentence]:
    """Parses texts that `clean_text` has been through."""
    if parser == RULES:
        return map(parse_by_rules, texts)
    documents = spacy_pipeline(parser).pipe(texts, batch_size=512)
    return (
        Sentence(
            document.text,
            [token.text for token in document],
            [token.head.i for token in document if parser == TREES],
        )
        for document in documents
    )


def parse_by_rules(text: str) -> Sentence:
    """The generated scenes' grammar, which takes any words.

    Links ("on", "nearest") cut the words into phrases. A phrase's last word is its head and the parent of
    its other words. The first phrase's head is the root; a link hangs from the root, and the next phrase's
    head from the link.
    """
    words = re.findall(r"\w+|\S", text)
    links = [position for position, word in enumerate(words) if word in _LINKS and position > 0]
    root = (links[0] if links else len(words)) - 1
    parents = [root] * len(words)
    for link, end in zip(links, [*links[1:], len(words)], strict=False):
        for position in range(link + 1, end):
            parents[position] = link if position == end - 1 else end - 1
    return Sentence(text, words, parents)


@functools.cache
def spacy_pipeline(parser: str) -> Any:
    if parser not in (TOKENS, TREES):
        raise InputError(f"unknown parser {parser!r}: upgrade refseg_fast")
    import spacy

    if parser == TOKENS:
        return spacy.blank("en")
    try:
        return spacy.load(TREES, exclude=["tagger", "attribute_ruler", "lemmatizer", "ner", "senter"])
    except OSError:
        raise InputError(
            f"dependency trees, which LSCM reads, need spaCy's parser: "
            f"install it with `python -m spacy download {TREES}`"
        ) from None
