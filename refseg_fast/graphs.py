"""Repeats a function of tensors as a CUDA graph, which spares the host its hundreds of launches."""

import collections
import contextlib
import functools
import gc
import os
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from refseg_fast.terminal import say

MOST_SHAPES = 8


def wants_graphs(model: Any, device: torch.device) -> bool:
    """A replay runs no Python, so each class of model must itself say that it can do without."""
    capturable = vars(type(model)).get("capturable", False)
    return device.type == "cuda" and capturable and os.environ.get("REFSEG_FAST_GRAPHS") != "0"


class _Graph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    result: Tensor


class Replayed:
    """Calls `function` on the inputs, moved to the GPU.

    A shape of the inputs runs eagerly the first time, which builds kernels and state. The second time it is
    captured, if fewer than `MOST_SHAPES` have been. The graphs share their memory, so together they hold what
    the largest needs. The function must keep its state in tensors that stay where they are.
    """

    def __init__(self, function: Callable[..., Tensor], device: torch.device, work: str) -> None:
        self.function, self.device, self.work = function, device, work
        self.graphs: dict[Any, _Graph] = {}
        self._calls: collections.Counter[Any] = collections.Counter()
        self.gave_up = False

    def is_captured(self, inputs: Sequence[Tensor]) -> bool:
        return _shapes(inputs) in self.graphs

    def __call__(self, *inputs: Tensor) -> Tensor:
        shapes = _shapes(inputs)
        if shapes not in self.graphs and len(self.graphs) < MOST_SHAPES and not self.gave_up:
            self._calls[shapes] += 1
            if self._calls[shapes] > 1:
                self._try_capture(shapes, inputs)
        if shapes not in self.graphs:
            return self.function(*(tensor.to(self.device, non_blocking=True) for tensor in inputs))
        graph, targets, result = self.graphs[shapes]
        for target, tensor in zip(targets, inputs, strict=True):
            target.copy_(tensor, non_blocking=True)
        with torch.cuda.device(self.device):
            graph.replay()
        return result.clone()

    def _try_capture(self, shapes: Any, inputs: Sequence[Tensor]) -> None:
        try:
            with torch.cuda.device(self.device), torch.inference_mode(False):
                self.graphs[shapes] = self._capture(inputs)
            return
        except Exception as error:
            cause = " ".join(str(error.__context__ or error).split())[:160]
        self.graphs.clear()
        self.gave_up = True
        torch.cuda.empty_cache()
        say(f"note: {self.work} runs without CUDA graphs, and so slower: {cause}")

    def _capture(self, inputs: Sequence[Tensor]) -> _Graph:
        targets = [torch.empty_like(tensor, device=self.device) for tensor in inputs]
        torch.cuda.synchronize()
        # A graph cannot use what eager calls have left in the allocator's cache.
        torch.cuda.empty_cache()
        before = torch.cuda.memory_reserved()
        graph, pool = torch.cuda.CUDAGraph(), next((g.graph.pool() for g in self.graphs.values()), None)
        try:
            result = _record(graph, pool, lambda: self.function(*targets))
        except Exception:
            # A failed capture leaves the random generator believing that it is still being captured.
            with contextlib.suppress(RuntimeError), warnings.catch_warnings(action="ignore"):
                _record(torch.cuda.CUDAGraph(), None, lambda: None)
            raise
        if torch.cuda.mem_get_info()[0] < torch.cuda.memory_reserved() - before:
            raise MemoryError("they would leave too little memory for the work that runs eagerly")
        return _Graph(graph, targets, result)


def _shapes(inputs: Sequence[Tensor]) -> Any:
    return tuple(tensor.shape for tensor in inputs)


@functools.cache
def _capture_stream(device: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def _record(graph: torch.cuda.CUDAGraph, pool: Any, function: Callable[[], Any]) -> Any:
    """Not `torch.cuda.graph`, which stays on its own stream after a failure."""
    with torch.cuda.stream(_capture_stream(torch.cuda.current_device())), contextlib.ExitStack() as undo:
        if gc.isenabled():  # Collecting an old graph would spoil the capture.
            gc.disable()
            undo.callback(gc.enable)
        # Meanwhile, the loader's thread may go on pinning memory.
        graph.capture_begin(pool, capture_error_mode="thread_local")
        try:
            return function()
        finally:
            graph.capture_end()
