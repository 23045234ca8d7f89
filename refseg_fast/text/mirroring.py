"""What a sentence says of its image's mirror image, where that is certain."""

import itertools
import re
from collections.abc import Sequence

from refseg_fast.text.parsers import Sentence

_OPPOSITE = {"left": "right", "right": "left"}
_SIDE = re.compile("left|right")
# A side, alone or run together with words of place: "leftmost", "bottomright", "top/left".
_PLACE = (
    "(?:top|bottom|upper|lower|far|front|back|mid|middle|center|centre|most|hand|side|corner|the|on|[/.,-])*"
)
_SIDE_WORD = re.compile(f"{_PLACE}(?:left|right){_PLACE}")
_LOOKS_LIKE_A_SIDE = re.compile(r"(?:b|f|up|out|down|copy|w)right.*|cleft|leftovers?")
# Directions that a mirror changes, but no exchange of words can: clocks, compasses, short forms and slips.
_OTHER_DIRECTION = re.compile(
    r".*clock.*|\d+(?::\d\d|[ap]m|o.?c?)|pm|(?:north|south)?(?:east|west)(?:ern|ernmost|most)?|port|starboard"
    r"|[lr]|[lr]t|[lr]hs|lft|lef|let|lefy|letf|elft|lfet|leff?t?t|rght|rigt|rigth|righ|riht|rite|rihgt|ight"
    r"|riight|rigjt|rigght|roght|ritgh|irght|girht"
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
    for before, word, after in zip(itertools.chain([""], words), words, [*words[1:], ""], strict=False):
        if _SIDE.search(word):
            if not _SIDE_WORD.fullmatch(word) and not _LOOKS_LIKE_A_SIDE.fullmatch(word):
                return False
            if word == "right" and after in _AFTER_DIRECTLY and before not in _BEFORE_A_SIDE:
                return False
        elif _OTHER_DIRECTION.fullmatch(word):
            return False
    return not _OTHER_SENSE.search(" ".join(words))


def mirrored_word(word: str) -> str:
    return _SIDE.sub(lambda side: _OPPOSITE[side[0]], word) if _SIDE_WORD.fullmatch(word) else word


def mirrored(sentence: Sentence) -> Sentence:
    return sentence.with_words([mirrored_word(word) for word in sentence.words])
