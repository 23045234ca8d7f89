"""From a plan's micro-batches to tensors. An image whose features are cached is not decoded."""

import contextlib
import multiprocessing
import pickle
import shutil
import signal
import traceback
import zlib
from collections.abc import Generator, Iterable, Iterator, Sequence, Sized
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, get_worker_info

from refseg_fast.data.feature_store import FeatureStore
from refseg_fast.data.images import Placement, square_mask
from refseg_fast.data.records import Expression, Scene, Split
from refseg_fast.data.sampling import Group, MicroBatch
from refseg_fast.data.views import Frame, View, as_batch, fixed_view, random_view
from refseg_fast.errors import InputError
from refseg_fast.text.mirroring import can_be_mirrored, mirrored, mirrored_word
from refseg_fast.text.parsers import Sentence
from refseg_fast.text.tokenizer import Expressions, Tokenizer

# Of scenes, and of compressed masks. Each takes a few kilobytes.
MOST_KEPT = 50_000
SHARED_MEMORY = Path("/dev/shm")
# Each worker has two batches ready and one in the making, and other processes have workers too.
SHARED_BYTES_PER_WORKER = 256 << 20


class TrainingBatch(NamedTuple):
    images: Tensor
    """uint8 `[I,3,S,S]`, or empty if there are `frames`."""
    expressions: Expressions
    masks: Tensor
    """uint8 `[E,S,S]`, from 0 to 255: how much of each pixel is the object, and is not ignored.

    With a `mask_stride`, it is float32 and that many times smaller.
    """
    weight: float
    ignored: Tensor | None = None
    """Like `masks`: how much of each pixel is ignored. None if nothing is."""
    frames: Sequence[Frame] = ()
    """With a feature cache, these stand for the images."""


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
    frames: Sequence[Frame] = ()


class SquareTruth(NamedTuple):
    """One object's part of a `TrainingBatch`."""

    mask: Tensor
    ignored: Tensor | None


def square_truth(scene: Scene, object: int, view: View, side: int) -> SquareTruth:
    def on_square(pixels: np.ndarray) -> Tensor:
        square = square_mask(pixels, view.placement(pixels.shape, side))
        return square.flip(1) if view.mirror else square

    mask, ignored = scene.mask(object), scene.ignore(object)
    if ignored is None:
        return SquareTruth(on_square(mask), None)
    return SquareTruth(on_square(mask * (ignored == 0)), on_square(ignored))


def stacked_ignored(truths: list[SquareTruth], always: bool) -> Tensor | None:
    if not always and all(truth.ignored is None for truth in truths):
        return None
    return torch.stack([torch.zeros_like(mask) if ignored is None else ignored for mask, ignored in truths])


class CachedViews(NamedTuple):
    """Where one encoder's features are kept."""

    store: FeatureStore
    encoder: str
    """A digest of all that decides them, the view aside."""

    def name(self, split: Split, image: int, view: View) -> str:
        return f"{self.encoder}-{view.name(split, image)}"

    def stems(self, split: Split) -> set[str]:
        """What the names of each image's views have before their dot."""
        return {f"{self.encoder}-{key}" for key in split.image_keys.tolist()}


@dataclass
class _Batches(Dataset[Any]):
    split: Split
    tokenizer: Tokenizer
    image_size: int
    cached: CachedViews | None = field(default=None, kw_only=True)

    def _images(self, planned: MicroBatch, shown: list[tuple[Scene, View]]) -> tuple[Tensor, list[Frame]]:
        if self.cached is None:
            return as_batch([view.square(scene.image(), self.image_size) for scene, view in shown]), []
        frames = []
        for group, (scene, view) in zip(planned.groups, shown, strict=True):
            name = self.cached.name(self.split, group.image, view)
            frame = Frame(scene, view, self.image_size, int(self.split.image_keys[group.image]), name)
            frames.append(frame if name in self.cached.store else frame.decoded())
        return torch.empty(0), frames

    def _expressions(
        self, planned: MicroBatch, sentences: list[Sentence], full_width: bool = False
    ) -> Expressions:
        image_index = [number for number, group in enumerate(planned.groups) for _ in group.expressions]
        return self.tokenizer.encode(sentences, full_width=full_width).on_images(image_index)


@dataclass
class TrainingBatches(_Batches):
    augment: bool = False
    full_width: bool = False
    """Pads every batch to the word limit, so that a compiler or a CUDA graph sees one length."""
    views: int | None = None
    """Augmentation takes turns with this many views of each image. With None, each is new."""
    mask_stride: int = field(default=1, kw_only=True)
    """Masks are averaged over squares of this side, once, where the loss would do it at every step."""
    _scenes: dict[int, Scene] = field(default_factory=dict, init=False, repr=False)
    _masks: dict[tuple[int, int, View], bytes] = field(default_factory=dict, init=False, repr=False)

    def __getitem__(self, planned: MicroBatch) -> TrainingBatch:
        shown, sentences, truths = [], [], []
        for group in planned.groups:
            scene = self._scene(group.image)
            view, chosen = self._view(group, scene), [scene.expressions[at] for at in group.expressions]
            objects = {
                number: self._truth(scene, group.image, number, view) for number in {e.object for e in chosen}
            }
            shown.append((scene, view))
            truths += [objects[e.object] for e in chosen]
            sentences += [mirrored(e.sentence) if view.mirror else e.sentence for e in chosen]
        images, frames = self._images(planned, shown)
        return TrainingBatch(
            images,
            self._expressions(planned, sentences, self.full_width),
            torch.stack([truth.mask for truth in truths]),
            planned.weight,
            stacked_ignored(truths, always=self.full_width and self.split.ignores_pixels),
            frames,
        )

    def _may_keep(self, table: Sized) -> bool:
        """Only where a step waits for it: beside cached features, and outside a loading process."""
        return self.cached is not None and len(table) < MOST_KEPT and get_worker_info() is None

    def _scene(self, image: int) -> Scene:
        scene = self._scenes.get(image) or self.split.scene(image)
        if self._may_keep(self._scenes):
            self._scenes[image] = scene
        return scene

    def _view(self, group: Group, scene: Scene) -> View:
        if not self.augment:
            return View()
        if self.views is None:
            view = random_view(group.seed)
        else:
            view = fixed_view(self.split, group.image, group.turn % self.views)
        return view._replace(mirror=view.mirror and self._can_mirror([e.sentence for e in scene.expressions]))

    def _truth(self, scene: Scene, image: int, object: int, view: View) -> SquareTruth:
        """Beside cached features, decoding and resizing the masks would take a tenth of a small step."""
        if kept := self._masks.get((image, object, view)):
            dtype = torch.float32 if self.mask_stride > 1 else torch.uint8
            side = self.image_size // self.mask_stride
            mask, *ignored = torch.frombuffer(bytearray(zlib.decompress(kept)), dtype=dtype).view(
                -1, side, side
            )
            return SquareTruth(mask, ignored[0] if ignored else None)
        truth = square_truth(scene, object, view, self.image_size)
        if self.mask_stride > 1:
            truth = SquareTruth._make(
                None if plane is None else F.avg_pool2d(plane[None].float(), self.mask_stride)[0]
                for plane in truth
            )
        if self._may_keep(self._masks):
            planes = torch.stack([plane for plane in truth if plane is not None])
            self._masks[image, object, view] = zlib.compress(planes.numpy().data, 1)
        return truth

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
        shown, sentences, samples = [], [], []
        for group in planned.groups:
            scene = self.split.scene(group.image)
            chosen = [scene.expressions[position] for position in group.expressions]
            # A mask has its image's size, and is quicker to decode.
            placement = View().placement(scene.mask(chosen[0].object).shape, self.image_size)
            shown.append((scene, View()))
            samples += [Sample(scene, e, placement) for e in chosen]
            asked = (
                unrelated_expressions(self.split, group.image)
                if self.shuffle_sentences
                else scene.expressions
            )
            sentences += [asked[position].sentence for position in group.expressions]
        images, frames = self._images(planned, shown)
        return ScoringBatch(images, self._expressions(planned, sentences), samples, frames)


def unrelated_expressions(split: Split, image: int) -> list[Expression]:
    """One from anywhere in the split for each of the image's own."""
    rng, drawn = np.random.default_rng(image), []
    for _ in range(split.expression_counts[image]):
        expressions = split.scene(int(rng.integers(split.image_count))).expressions
        drawn.append(expressions[int(rng.integers(len(expressions)))])
    return drawn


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
    # Python's own default starts each worker anew: that takes seconds, and runs the user's script again.
    start_method = "spawn" if multiprocessing.get_start_method(allow_none=True) == "spawn" else "fork"
    loader = DataLoader(
        batches,
        batch_size=None,
        sampler=plan,
        num_workers=workers,
        multiprocessing_context=start_method,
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
