"""Runs a frozen backbone once for each view of an image, and reads its features back after that."""

import hashlib
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from rich import filesize
from torch import Tensor, nn

from refseg_fast import devices
from refseg_fast._torch_private import has_hooks, write_count
from refseg_fast.data.batches import CachedViews, ScoringBatch
from refseg_fast.data.feature_store import FeatureStore, features_folder
from refseg_fast.data.records import Split
from refseg_fast.data.views import Frame, View, as_batch
from refseg_fast.encoders import Backbone, FeaturePyramid
from refseg_fast.encoders.fixed import is_fixed
from refseg_fast.inference.logits import coarse_logits, image_features, logits_from
from refseg_fast.models import SegmentationModel
from refseg_fast.nn.layers import is_plain
from refseg_fast.terminal import say
from refseg_fast.training.config import TrainConfig

# A CPU encodes this many images at a time, if that gives the numbers that each gets alone.
CPU_BATCH = 4


class FeatureCache:
    """One backbone's features, in one precision."""

    def __init__(self, model: SegmentationModel, store: FeatureStore, precision: str) -> None:
        self.model, self.precision, self.device = model, precision, model.device
        weights = _weights(model)
        self._weights, self._writes = _digest(weights), _writes(weights)
        self._calls, self._has_changed = 0, False
        # What the backbone makes of one image tells apart what its weights cannot: its code and settings,
        # the image size, and each library, kernel or processor that rounds in another way.
        side = model.config.image_size
        noise = np.random.default_rng(0).integers(256, size=(side + 1, side, 3), dtype=np.uint8)
        probe = View().square(noise, side)
        (self._sample,) = self._encode([probe])
        key = _digest(self._sample)
        self.views = CachedViews(store, hashlib.sha256(self._weights + key).hexdigest()[:32])
        first, *_, last = self._encode([probe, *[255 - probe] * (CPU_BATCH - 2), probe])
        self._batches_alike = _digest(first) == _digest(last) == key
        # Not so for a network that adds noise, or takes statistics over the batch.
        self.depends_on_image_alone = self._batches_alike or (
            _digest(self._encode([probe])[0]) == key and all(map(_is_near, first, self._sample))
        )

    @property
    def bytes_per_view(self) -> int:
        return sum(level.nbytes for level in self._sample)

    def __call__(self, frames: Sequence[Frame]) -> FeaturePyramid | Tensor:
        """The features, on the host. Once the backbone has changed, the images."""
        if not self._backbone_is_the_same():
            return as_batch([frame.pixels() for frame in frames])
        store, pinned = self.views.store, self.device.type == "cuda"
        levels = [
            torch.empty(len(frames), *level.shape, dtype=level.dtype, pin_memory=pinned)
            for level in self._sample
        ]
        rows = [[_bytes(level[row]) for level in levels] for row in range(len(frames))]
        missing = {
            row: frame.decoded()
            for row, frame in enumerate(frames)
            if frame.name is None or not store.read(frame.name, rows[row])
        }
        for batch in self._in_batches(list(missing)):
            for row, encoded in zip(batch, self._encode([missing[r].pixels() for r in batch]), strict=True):
                for level, features in zip(levels, encoded, strict=True):
                    level[row] = features
                if name := missing[row].name:
                    store.write(name, rows[row])
        return self.model.backbone.pyramid([level.movedim(-1, 1) for level in levels])

    def coarse_logits(self, batch: ScoringBatch) -> Tensor:
        """As `inference.logits.coarse_logits`, for a model in eval mode."""
        model, images = self.model, self(batch.frames)
        if not isinstance(images, FeaturePyramid):
            return coarse_logits(model, images, batch.expressions)
        return logits_from(model, image_features(model, images), batch.expressions)

    def _in_batches(self, rows: list[int]) -> list[list[int]]:
        """On a CPU, an image's numbers must not depend on which others were missing with it."""
        if self.device.type == "cuda":
            return [rows] if rows else []
        together = len(rows) - len(rows) % CPU_BATCH if self._batches_alike else 0
        batches = [rows[first : first + CPU_BATCH] for first in range(0, together, CPU_BATCH)]
        return batches + [[row] for row in rows[together:]]

    @torch.no_grad()
    def _encode(self, squares: list[Tensor]) -> list[tuple[Tensor, ...]]:
        """Each image's levels, `[H,W,C]` and before dropout."""
        dropout = self.model.backbone.dropout
        was_training = dropout.training
        dropout.eval()
        with devices.autocast(self.device, self.precision):
            levels = self.model.backbone(as_batch(squares).to(self.device)).tensors()
        dropout.train(was_training)
        return list(zip(*(level.movedim(1, -1) for level in levels), strict=True))

    def _backbone_is_the_same(self) -> bool:
        """A model of the user's may unfreeze, hook or overwrite it at any step."""
        if self._has_changed:
            return False
        self._calls += 1
        weights = _weights(self.model)
        self._has_changed, writes = not _is_fixed(self.model, weights), _writes(weights)
        # Reading every weight is slow, so writes that torch does not count are looked for ever more rarely.
        if not self._has_changed and (writes != self._writes or self._calls.bit_count() == 1):
            self._has_changed, self._writes = _digest(weights) != self._weights, writes
        if self._has_changed:
            say("note: the backbone has changed, so its features are no longer cached")
        return not self._has_changed


def open_feature_caches(
    config: TrainConfig, model: SegmentationModel, precision: str, train: Split, val: Split
) -> tuple[FeatureCache | None, FeatureCache | None]:
    """For training, and for validation, which is in float32."""
    recipe, gigabytes = config.recipe, config.run.feature_cache_gb
    view_count = recipe.views if recipe.augment else 1
    # For a GPU, the host would read and send more bytes than the image's, to save little work.
    pays = config.data.data is not None and model.device.type == "cpu"
    if not (pays if gigabytes is None else gigabytes) or not view_count or not config.model.backbone.frozen:
        return None, None
    if not (_only_its_backbone_sees_images(model) and _is_fixed(model, _weights(model))):
        say("Cache     none, as this model changes its backbone, hooks it, or reads the images itself")
        return None, None
    store = FeatureStore(features_folder(), None if gigabytes is None else round(gigabytes * 1e9))
    for_training = FeatureCache(model, store, precision)
    for_validation = for_training if precision == "float32" else FeatureCache(model, store, "float32")
    if not for_training.depends_on_image_alone:
        say("Cache     none, as this backbone's features do not depend on the image alone")
        return None, None
    _make_room(for_training, train, view_count, for_validation, val)
    return for_training, for_validation


def _make_room(
    for_training: FeatureCache, train: Split, view_count: int, for_validation: FeatureCache, val: Split
) -> None:
    store = for_training.views.store
    room = store.prune(for_training.views.stems(train) | for_validation.views.stems(val))
    needed = train.image_count * view_count * for_training.bytes_per_view
    needed += val.image_count * for_validation.bytes_per_view
    fit = f"within a budget of {filesize.decimal(store.budget)}"
    if needed > room:
        remedy = "raise --feature_cache_gb" if room == store.budget else "free some of that disk"
        fit = f"of which {100 * room // needed}% fit: {remedy} for more speed"
    if store.is_writable:
        say(f"Cache     {store.folder}: {filesize.decimal(needed)} of backbone features, {fit}")


def _only_its_backbone_sees_images(model: SegmentationModel) -> bool:
    return all(
        getattr(type(model), name) is getattr(SegmentationModel, name) and name not in vars(model)
        for name in ("forward", "coarse_logits")
    )


def _is_fixed(model: SegmentationModel, weights: list[Tensor]) -> bool:
    """Whether its backbone is frozen, in eval mode, and with no adapter, hook or pruning."""
    backbone = model.backbone
    if has_hooks(model) or not is_plain(backbone, Backbone) or not is_plain(backbone.dropout, nn.Dropout2d):
        return False
    return is_fixed(backbone.network) and (backbone.aligned is None or is_fixed(backbone.aligned))


def _weights(model: SegmentationModel) -> list[Tensor]:
    return [*model.backbone.parameters(), *model.backbone.buffers()]


def _writes(weights: list[Tensor]) -> list[tuple[int, int]]:
    return [(tensor.data_ptr(), write_count(tensor)) for tensor in weights]


def _is_near(found: Tensor, expected: Tensor) -> bool:
    """Within half precision's rounding."""
    return bool((found.float() - expected.float()).norm() <= 0.05 * expected.float().norm())


def _bytes(tensor: Tensor) -> np.ndarray:
    return tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy()


def _digest(tensors: Iterable[Tensor]) -> bytes:
    hashed = hashlib.sha256()
    for tensor in tensors:
        hashed.update(f"{tensor.dtype}{tuple(tensor.shape)}".encode())
        hashed.update(_bytes(tensor).data)
    return hashed.digest()
