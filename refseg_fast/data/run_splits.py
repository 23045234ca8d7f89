"""A run's training and validation splits, from one dataset or several."""

from typing import NamedTuple

import numpy as np

from refseg_fast.data.datasets import DataConfig, open_in_each, open_source, open_split
from refseg_fast.data.division import Division
from refseg_fast.data.mixture import mixed
from refseg_fast.data.records import Split
from refseg_fast.errors import InputError
from refseg_fast.terminal import numbered


class RunSplits(NamedTuple):
    train: Split
    val: Split
    lines: list[str]
    """What was read, for the user."""


def open_run_splits(
    config: DataConfig, names: tuple[str, str], parser: str, division: Division, max_words: int | None
) -> RunSplits:
    """Training has the made phrases. It loses the photos on which another of the datasets is validated."""
    train_name, val_name = names
    if not isinstance(config.data, list):
        train = open_split(config, train_name, parser, division, made=True)
        val = open_split(config, val_name, parser, division)
        return RunSplits(train, val, [train.report(max_words), val.report(max_words)])

    vals = open_in_each(config, val_name, parser, division)
    trains = [
        _training_part(single, train_name, parser, division, is_validated=bool(part))
        for single, part in zip(config.each(), vals, strict=True)
    ]
    if len({part.fingerprint for part in trains}) < len(trains):
        raise InputError("--data has the same dataset twice: give it once")
    lines, kept = [], []
    for part, own in zip(trains, vals, strict=True):
        lines += [part.report(max_words)]
        lines += [
            own.report(max_words) if own else f"{part.dataset} has no {val_name}, and is only trained on"
        ]
        kept.append(np.ones(part.image_count, bool))
    for number, part in enumerate(trains):
        for other in (val for val in vals if val and val is not vals[number]):
            if shared := other.count_among(part.known_by):
                kept[number] &= ~part.among(other.known_by)
                lines.append(
                    f"{shared:,} of the {other.image_count:,} images of {other.dataset} {other.name} are "
                    f"also in {part.dataset} {part.name}, and are left out of training"
                )
    if not any(images.any() for images in kept):
        raise InputError("every training image of --data is also validated on: give datasets of other photos")
    train, val = mixed(train_name, trains, kept), mixed(val_name, [part for part in vals if part])
    sizes = (
        f"{s.name} has {numbered(s.image_count, 'image[|s]')} "
        f"and {numbered(s.expression_count, 'expression[|s]')}"
        for s in (train, val)
    )
    return RunSplits(train, val, [*lines, f"together, {'; '.join(sizes)}"])


def _training_part(
    config: DataConfig, name: str, parser: str, division: Division, is_validated: bool
) -> Split:
    """A dataset without splits gives all that it does not hold out, whatever the others call their splits."""
    source = open_source(config)
    if source and not source.has_splits():
        return open_split(config, "train" if is_validated else None, parser, division, made=True)
    return open_split(config, name, parser, division, made=True)
