"""Any list of samples as a split, so that it is scored as a whole dataset is: each photo once."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from refseg_fast.data.records import Scene, Split
from refseg_fast.errors import InputError
from refseg_fast.scoring.samples import Sample, Samples
from refseg_fast.text.parsers import Sentence, parse


class SelectedScene(Scene):
    """Samples of one photo. Each is an object of its own."""

    def __init__(self, samples: list[Sample], sentences: list[Sentence]) -> None:
        self.name, self._samples = samples[0].scene.name, samples
        self.expressions = [
            sample.expression._replace(object=number, sentence=sentence)
            for number, (sample, sentence) in enumerate(zip(samples, sentences, strict=True))
        ]

    def image(self) -> np.ndarray:
        return self._samples[0].scene.image()

    def mask(self, object: int) -> np.ndarray:
        sample = self._samples[object]
        return sample.scene.mask(sample.expression.object)

    def ignore(self, object: int) -> np.ndarray | None:
        sample = self._samples[object]
        return sample.scene.ignore(sample.expression.object)


@dataclass(kw_only=True)
class Selection(Split):
    scenes: list[SelectedScene]

    def scene(self, index: int) -> SelectedScene:
        return self.scenes[index]


def as_split(samples: Iterable[Sample], parser: str | None) -> tuple[Split, np.ndarray]:
    """The split, with its sentences as `parser` makes them, and each sample's place in it."""
    if isinstance(samples, Samples) and parser in (None, samples.parser):
        return samples.split, np.arange(len(samples))
    chosen = checked_samples(samples)
    sentences = [sample.expression.sentence for sample in chosen]
    if parser:
        sentences = list(parse(parser, [sentence.text for sentence in sentences]))
    photos: dict[object, list[int]] = {}
    for number, sample in enumerate(chosen):
        photos.setdefault((sample.origin, sample.scene.name), []).append(number)
    origins = [chosen[numbers[0]].origin for numbers in photos.values()]
    order = list(itertools.chain.from_iterable(photos.values()))
    # A part must not pass for the split whose figure a paper gives.
    split = Selection(
        name=f"chosen from {' + '.join(dict.fromkeys(origin.split for origin in origins))}",
        dataset=" + ".join(dict.fromkeys(origin.dataset for origin in origins)),
        fingerprint="",
        expression_counts=np.array([len(numbers) for numbers in photos.values()]),
        expression_objects=np.arange(len(chosen)),
        word_counts=np.array([len(sentences[number].words) for number in order]),
        image_keys=np.array([origin.image_key for origin in origins]),
        pixel_keys=np.array([origin.pixel_key for origin in origins]),
        words=(),
        scenes=[
            SelectedScene([chosen[n] for n in numbers], [sentences[n] for n in numbers])
            for numbers in photos.values()
        ],
    )
    if isinstance(samples, Samples):
        split.name, split.partition, split.notes = (
            samples.split.name,
            samples.split.partition,
            samples.split.notes,
        )
    return split, np.argsort(order)


def checked_samples(samples: Iterable[Sample]) -> list[Sample]:
    chosen: list[Sample] = [samples] if isinstance(samples, Sample) else list(samples)
    if not chosen:
        raise InputError("there are no samples to score: give at least one")
    if not all(isinstance(sample, Sample) for sample in chosen):
        raise InputError("samples must be what refseg_fast.open_dataset returns, or a list of some of those")
    return chosen
