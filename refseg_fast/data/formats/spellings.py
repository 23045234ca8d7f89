"""The names of columns and splits as people type them."""

import difflib
import functools
import re
from typing import Any

from refseg_fast.errors import InputError
from refseg_fast.text.parsers import clean_text

COLUMNS = ("image", "text", "mask", "mask_value", "split", "ignore", "no_target")
_LONG_FORMS = {"training": "train", "valid": "val", "validate": "val", "validation": "val", "testing": "test"}
_USUAL_SPLITS = ("train", "val", "test")
_SPLIT_IN_A_NAME = re.compile(
    r"(?<![a-z])(trainval|minival|train(?:ing)?|val(?:id(?:ation)?)?|test(?:ing)?|dev)(\d*|_?[a-d])(?![a-z\d])",
    re.IGNORECASE,
)
_WORDS_FOR_SPLIT = re.compile(".*split.*|set|subset|dataset|part|partition|fold|phase|stage|mode|usage")


@functools.lru_cache(1 << 12)
def plain_name(name: str) -> str:
    """Without what must not matter: letter case, spaces and other separators."""
    return re.sub("[ _-]", "", clean_text(name[:100]))


def plain_split(name: str) -> str:
    plain = plain_name(name)
    return "val" if plain in ("valid", "validation") else plain


def split_in(name: str) -> str:
    """The split that a file or a folder is named after, as in "instances_val2017". "" if there is none."""
    if shard := re.fullmatch(r"(\w+)-\d+-of-\d+.*", name):
        return _LONG_FORMS.get(shard[1], shard[1])
    if not (found := _SPLIT_IN_A_NAME.search(name)):
        return ""
    return _LONG_FORMS.get(found[1].lower(), found[1].lower()) + found[2]


_COLUMN_BY_PLAIN_NAME = {plain_name(column): column for column in COLUMNS}


def with_our_columns(entry: dict[str, Any]) -> dict[str, Any]:
    """Other columns are left alone, unless one seems to be meant as an optional column that is absent."""
    others = {key: plain_name(key) for key in entry if key not in COLUMNS}
    renamed = {_COLUMN_BY_PLAIN_NAME.get(name, key): entry[key] for key, name in others.items()} | entry
    for key, name in others.items():
        value = entry[key]
        may_be_split = isinstance(value, str) and _WORDS_FOR_SPLIT.fullmatch(name)
        if "split" not in renamed and (
            _is_slip(name, "split") or (may_be_split and plain_name(value) in (*_USUAL_SPLITS, *_LONG_FORMS))
        ):
            raise InputError(f'"{key}" seems to mean "split": rename it, or remove it')
        if "mask_value" not in renamed and (_is_slip(name, "maskvalue") or name == "maskval"):
            raise InputError(f'"{key}" seems to mean "mask_value": rename it, or remove it')
    return renamed


def is_near_miss(label: str, split: str) -> bool:
    """Whether a line in the split `label` was probably meant for `split`. Both are plain names."""
    if split not in _USUAL_SPLITS or label == split:
        return False
    # These are splits of their own: "train2", "testa", "minival".
    is_variant = split in label and re.sub(r"\W", "", label) not in (split, split + split[-1])
    return _LONG_FORMS.get(label) == split or (not is_variant and _is_slip(label, split))


@functools.lru_cache(1 << 12)
def _is_slip(name: str, meant: str) -> bool:
    if abs(len(name) - len(meant)) > 1:
        return False
    return sorted(name) == sorted(meant) or difflib.SequenceMatcher(None, name, meant).ratio() >= 0.8
