"""What a sentence says of its image's mirror image, where that is certain."""

import functools
import re
from collections.abc import Sequence

from refseg_fast.text.parsers import Sentence

_OPPOSITE = {"left": "right", "right": "left"}
_SIDE = re.compile("left|right")
# A side, alone or run together with words of place: "leftmost", "bottomright", "top/left".
_PLACE = (
    "(?:top|bottom|upper|lower|far|front|back|mid|middle|center|centre|most|est|ish|hand|side|corner|the|on"
    "|[/.,-])*"
)
_SIDE_WORD = re.compile(f"{_PLACE}(?:left|right){_PLACE}")
# Words that hold a side's letters, or are one slip from them, and mean something else.
_NO_SIDE = re.compile(
    r"(?:b|f|up|out|down|copy|w)right.*|[eflmnst]ight|l[io]ft|le[ns]t|[cdhw]l?eft|leftovers?"
)
_SLIP = re.compile(
    "|".join(
        f"{side[:i]}.?{side[i + 1 :]}|{side[:i]}.{side[i:]}|{side[:i]}{side[i : i + 2][::-1]}{side[i + 2 :]}"
        for side in _OPPOSITE
        for i in range(len(side))
    )
)
# Directions that a mirror changes, and no exchange of words can: clocks, compasses and short forms.
_OTHER_DIRECTION = re.compile(
    r".*clock.*|\d+(?::\d\d|[ap]m|o.?c?)|pm|(?:north|south)?(?:east|west)(?:ern)?(?:most)?"
    r"|port|starboard|[lr]|[lr]t|[lr]hs|rite"
)
# Before these, "right" can mean "directly".
_AFTER_DIRECTLY = frozenset(
    "above across after against ahead along around at away before behind below beneath beside between by "  # noqa: SIM905
    "close down here in infront inside near next now off on onto out outside over past smack there to under "
    "underneath up where".split()
)
# After these, both words are sides all the same: "on the right next to the door".
_BEFORE_A_SIDE = frozenset(
    "the on to at from in far top bottom upper lower his her its their our your my very".split()  # noqa: SIM905
)
_OTHER_SENSE = re.compile(
    r"\b(?:left (?:over|behind|out|alone|open)|(?:is|are|was|has|have|been|'s) left(?! (?:of|most|hand|side))"
    r"|right (?:- )?angled?|right (?:- )?side (?:- )?up|all right|(?:left|right) (?:- )?handed)\b"
)


def can_be_mirrored(sentences: Sequence[Sequence[str]]) -> bool:
    """For all the sentences of one image. Some must name a side, which shows that they are English."""
    names_a_side = any(_SIDE_WORD.fullmatch(word) for words in sentences for word in words)
    return names_a_side and all(map(_is_certain, sentences))


def _is_certain(words: Sequence[str]) -> bool:
    for before, word, after in zip(["", *words], words, [*words[1:], ""], strict=False):
        if word == "right" and after in _AFTER_DIRECTLY and before not in _BEFORE_A_SIDE:
            return False
        if _is_doubtful(word):
            return False
    return not _OTHER_SENSE.search(" ".join(words))


@functools.lru_cache(1 << 16)
def _is_doubtful(word: str) -> bool:
    if _SIDE_WORD.fullmatch(word) or _NO_SIDE.fullmatch(word):
        return False
    return bool(_SIDE.search(word) or _SLIP.fullmatch(word) or _OTHER_DIRECTION.fullmatch(word))


def mirrored_word(word: str) -> str:
    return _SIDE.sub(lambda side: _OPPOSITE[side[0]], word) if _SIDE_WORD.fullmatch(word) else word


def mirrored(sentence: Sentence) -> Sentence:
    return sentence.with_words([mirrored_word(word) for word in sentence.words])
