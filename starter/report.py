"""Scores a model on the names of categories, on the photos of coco/ that the starter was not trained on.

python -m starter.report CHECKPOINT DATA
"""

import argparse
import itertools
import json
import random
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

import refseg_fast
from refseg_fast import cli
from refseg_fast.errors import InputError
from starter.train import LEFT_OUT

LEAST_SHARE = 0.02
ABSENT_PER_PHOTO = 5


class Answer(NamedTuple):
    name: str
    score: float
    iou: float | None
    """None if the photo has no such object."""


def answers(checkpoint: str, coco: Path) -> Iterator[Answer]:
    """For each name whose objects cover 2% of a photo, and for names that the photo lacks."""
    segmenter = refseg_fast.load(checkpoint, precision="float32")
    samples, rng = list(refseg_fast.open_dataset(coco, split="val")), random.Random(0)
    for _, group in itertools.groupby(samples, lambda sample: sample.scene.name):
        labelled = list(group)
        present = [sample for sample in labelled if sample.mask.mean() > LEAST_SHARE]
        # Drawn as often as they occur, so that a name alone does not tell whether it is absent.
        others = [s.text for s in samples if s.text not in {own.text for own in labelled}]
        texts = [sample.text for sample in present] + rng.sample(others, ABSENT_PER_PHOTO)
        result = segmenter.predict(labelled[0].image, texts)
        if result.scores is None:
            raise InputError(f"{checkpoint} was trained without absent phrases, and has no scores")
        for index, (text, sample) in enumerate(itertools.zip_longest(texts, present)):
            iou = None
            if sample:
                counted = True if sample.ignore is None else ~sample.ignore
                mask, truth = result.mask(index) & counted, sample.mask & counted
                iou = (mask & truth).sum() / (mask | truth).sum()
            yield Answer(text, result.scores[index], iou)


def summary(found: list[Answer]) -> dict[str, float]:
    present, absent = (
        np.array([a.score for a in found if (a.iou is None) == side]) for side in (False, True)
    )
    return {
        "present": len(present),
        "absent": len(absent),
        "mean_iou": float(np.mean([answer.iou for answer in found if answer.iou is not None])),
        "area_under_roc": float((np.sign(present[:, None] - absent).mean() + 1) / 2),
        "present_but_empty": float((present <= 0.5).mean()),
        "absent_and_empty": float((absent <= 0.5).mean()),
    }


def main() -> None:
    parser = cli.Parser(
        prog="python -m starter.report",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("checkpoint", metavar="CHECKPOINT")
    parser.add_argument("data", type=Path, metavar="DATA")
    arguments = parser.parse_args()
    found = list(answers(arguments.checkpoint, arguments.data / "coco"))
    ten = [answer for answer in found if answer.name in LEFT_OUT]
    print(json.dumps({"all names": summary(found), "the ten names": summary(ten)}, indent=1))


if __name__ == "__main__":
    cli.run(main, memory_remedy="close other programs")
