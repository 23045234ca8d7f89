"""Repeated prediction on a GPU, as CUDA graphs that follow whatever is done to the model."""

import itertools
import threading
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from refseg_fast._torch_private import has_hooks
from refseg_fast.graphs import Replayed
from refseg_fast.inference.logits import DEFAULT_BATCH_SIZE, coarse_logits
from refseg_fast.models import Expressions, SegmentationModel
from refseg_fast.ops.registry import request


class _Snapshot:
    """A model's layers, hooks and attributes, and where its weights lie. Their values do not matter."""

    def __init__(self, model: SegmentationModel) -> None:
        modules = list(model.modules())
        self.can_replay = not any(module.training or has_hooks(module) for module in modules)
        self.model, self.tensors = model, [*model.parameters(), *model.buffers()]
        self.tables = [vars(module) for module in modules]
        self.tables += [value for table in self.tables for value in table.values() if isinstance(value, dict)]
        # Held, so that no id is reused, and a stale graph reads memory that is still ours.
        self.held = [list(table.values()) for table in self.tables], [t.detach() for t in self.tensors]
        self.state = self._state()

    def _state(self) -> tuple[Any, ...]:
        members = list(map(id, itertools.chain.from_iterable(map(dict.values, self.tables))))
        precision = torch.backends.cudnn.conv.fp32_precision, torch.backends.cuda.matmul.fp32_precision  # type: ignore[attr-defined]
        return (
            members,
            list(map(Tensor.data_ptr, self.tensors)),
            has_hooks(self.model),
            request.name,
            precision,
        )

    def holds(self) -> bool:
        return self._state() == self.state


class RepeatedLogits:
    """`coarse_logits` for one image, with phrases that are padded to the word limit and by `padded_count`."""

    def __init__(self, model: SegmentationModel, precision: str = "float32") -> None:
        self.model, self.precision, self._lock = model, precision, threading.Lock()
        self._start_afresh()

    def __reduce__(self) -> tuple[Any, ...]:
        return RepeatedLogits, (self.model, self.precision)

    def _start_afresh(self) -> None:
        self._snapshot = _Snapshot(self.model)
        self.replayed = Replayed(self._logits, self.model.device, "prediction")

    def _logits(self, image: Tensor, *expressions: Tensor) -> Tensor:
        return coarse_logits(self.model, image, Expressions(*expressions), precision=self.precision)

    def __call__(self, image: Tensor, expressions: Expressions) -> Tensor:
        """The logits, on the CPU."""
        inputs: Sequence[Tensor] = (image, *expressions)
        with self._lock:
            # The model is checked while the GPU works.
            logits = self.replayed(*inputs) if self.replayed.is_captured(inputs) else None
            if not self._snapshot.holds():
                torch.cuda.synchronize(self.replayed.device)
                self._start_afresh()
            elif logits is not None:
                return logits.cpu()
            if self._snapshot.can_replay and len(expressions.tokens) <= DEFAULT_BATCH_SIZE:
                return self.replayed(*inputs).cpu()
        return self._logits(*inputs).cpu()


def padded_count(phrases: int) -> int:
    """Powers of two, so that five graphs serve every number of phrases that fits one pass."""
    return phrases if phrases > DEFAULT_BATCH_SIZE else 1 << (phrases - 1).bit_length()
