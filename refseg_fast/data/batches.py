"""From a plan's micro-batches to tensors. Each image and mask is decoded and resized once per batch."""

import contextlib
import pickle
import shutil
import signal
import traceback
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from refseg_fast.data.images import Placement, place, square_image, square_mask
from refseg_fast.data.records import Expression, Scene, Split
from refseg_fast.data.sampling import MicroBatch
from refseg_fast.errors import InputError
from refseg_fast.text.mirroring import can_be_mirrored, mirrored, mirrored_word
from refseg_fast.text.parsers import Sentence
from refseg_fast.text.tokenizer import Expressions, Tokenizer

SMALLEST_ZOOM = 0.75
SHARED_MEMORY = Path("/dev/shm")
# Each worker has two batches ready and one in the making, and other processes have workers too.
SHARED_BYTES_PER_WORKER = 256 << 20


class TrainingBatch(NamedTuple):
    images: Tensor
    """uint8 `[I,3,S,S]`."""
    expressions: Expressions
    masks: Tensor
    """uint8 `[E,S,S]`, from 0 to 255: how much of each pixel is the object, and is not ignored."""
    weight: float
    ignored: Tensor | None = None
    """Like `masks`: how much of each pixel is ignored. None if nothing is."""


class Sample(NamedTuple):
    """One expression of a scoring batch."""

    scene: Scene
    """It holds the true mask, which is decoded when it is compared: at full size, a batch's may not fit."""
    expression: Expression
    placement: Placement


class ScoringBatch(NamedTuple):
    images: Tensor
    expressions: Expressions
    samples: list[Sample]


class SquareTruth(NamedTuple):
    """One object's part of a `TrainingBatch`."""

    mask: Tensor
    ignored: Tensor | None


def square_truth(scene: Scene, object: int, placement: Placement, mirror: bool = False) -> SquareTruth:
    def on_square(pixels: np.ndarray) -> Tensor:
        square = square_mask(pixels, placement)
        return square.flip(1) if mirror else square

    mask, ignored = scene.mask(object), scene.ignore(object)
    if ignored is None:
        return SquareTruth(on_square(mask), None)
    return SquareTruth(on_square(mask * (ignored == 0)), on_square(ignored))


def stacked_ignored(truths: list[SquareTruth], always: bool) -> Tensor | None:
    if not always and all(truth.ignored is None for truth in truths):
        return None
    return torch.stack([torch.zeros_like(mask) if ignored is None else ignored for mask, ignored in truths])


@dataclass
class _Batches(Dataset[Any]):
    split: Split
    tokenizer: Tokenizer
    image_size: int

    def _inputs(
        self, planned: MicroBatch, squares: list[Tensor], sentences: list[Sentence], full_width: bool = False
    ) -> tuple[Tensor, Expressions]:
        image_index = [number for number, group in enumerate(planned.groups) for _ in group.expressions]
        tokens = self.tokenizer.encode(sentences, full_width=full_width)
        return torch.stack(squares).permute(0, 3, 1, 2), tokens.on_images(image_index)


@dataclass
class TrainingBatches(_Batches):
    augment: bool = False
    full_width: bool = False
    """Pads every batch to the word limit, so that a compiler or a CUDA graph sees one length."""

    def __getitem__(self, planned: MicroBatch) -> TrainingBatch:
        squares, sentences, truths = [], [], []
        for group in planned.groups:
            scene = self.split.scene(group.image)
            image, chosen = scene.image(), [scene.expressions[position] for position in group.expressions]
            placement, mirror = place(image.shape[:2], self.image_size), False
            if self.augment:
                zoom, down, across, coin = np.random.default_rng(group.seed).random(4)
                placement = place(
                    image.shape[:2], self.image_size, 1 - zoom * (1 - SMALLEST_ZOOM), (down, across)
                )
                mirror = coin < 0.5 and self._can_mirror([e.sentence for e in scene.expressions])
            square = square_image(image, placement)
            objects = {
                number: square_truth(scene, number, placement, mirror)
                for number in {e.object for e in chosen}
            }
            squares.append(square.flip(1) if mirror else square)
            truths += [objects[e.object] for e in chosen]
            sentences += [mirrored(e.sentence) if mirror else e.sentence for e in chosen]
        return TrainingBatch(
            *self._inputs(planned, squares, sentences, self.full_width),
            torch.stack([truth.mask for truth in truths]),
            planned.weight,
            stacked_ignored(truths, always=self.full_width and self.split.ignores_pixels),
        )

    def _can_mirror(self, sentences: list[Sentence]) -> bool:
        # A run of 0.1.0 lacks the words that only mirroring makes, and must not train the unknown word.
        words = [sentence.words for sentence in sentences]
        return can_be_mirrored(words) and all(
            mirrored_word(word) in self.tokenizer.vocabulary for sentence in words for word in sentence
        )


@dataclass
class ScoringBatches(_Batches):
    shuffle_sentences: bool = False
    """A control: each mask is asked for with a sentence drawn from anywhere in the split."""

    def __getitem__(self, planned: MicroBatch) -> ScoringBatch:
        squares, sentences, samples = [], [], []
        for group in planned.groups:
            scene = self.split.scene(group.image)
            image, chosen = scene.image(), [scene.expressions[position] for position in group.expressions]
            placement = place(image.shape[:2], self.image_size)
            squares.append(square_image(image, placement))
            samples += [Sample(scene, e, placement) for e in chosen]
            rng = np.random.default_rng(group.image)
            sentences += [self._any_sentence(rng) if self.shuffle_sentences else e.sentence for e in chosen]
        return ScoringBatch(*self._inputs(planned, squares, sentences), samples)

    def _any_sentence(self, rng: np.random.Generator) -> Sentence:
        expressions = self.split.scene(int(rng.integers(self.split.image_count))).expressions
        return expressions[int(rng.integers(len(expressions)))].sentence


@contextlib.contextmanager
def loading(
    batches: _Batches, plan: Iterable[MicroBatch], workers: int, device: torch.device
) -> Iterator[Iterator[Any]]:
    """The plan's batches, in order, made ahead by `workers` processes."""
    if not workers:
        yield map(batches.__getitem__, plan)
        return
    # Tensors travel through shared memory, of which a container may have 64 MB. Bytes take a pipe.
    piped = (
        SHARED_MEMORY.is_dir() and shutil.disk_usage(SHARED_MEMORY).free < workers * SHARED_BYTES_PER_WORKER
    )
    loader = DataLoader(
        batches,
        batch_size=None,
        sampler=plan,
        num_workers=workers,
        collate_fn=pickle.dumps if piped else _unchanged,
        pin_memory=device.type == "cuda" and isinstance(batches, TrainingBatches) and not piped,
        worker_init_fn=_ignore_stop_signals,
        # Its own, so that starting the workers takes nothing from the model's random numbers.
        generator=torch.Generator(),
    )
    with contextlib.closing(_iterate(loader)) as iterator:
        yield map(pickle.loads, iterator) if piped else iterator


def _iterate(loader: DataLoader[Any]) -> Generator[Any, None, None]:
    """A loader stops its workers when its iterator is released, and closing this generator releases it."""
    try:
        yield from loader
    except BaseException as error:
        # These frames hold the iterator too.
        traceback.clear_frames(error.__traceback__)
        if isinstance(error, InputError):
            # The loader has put the worker's traceback in front of the message.
            raise InputError(str(error).rpartition("InputError: ")[2].strip()) from error
        raise


def _unchanged(batch: Any) -> Any:
    return batch


def _ignore_stop_signals(_: int) -> None:
    """A scheduler signals every process, and the trainer needs its workers until it has saved."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
