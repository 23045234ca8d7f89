"""Independent parts of a model as parallel branches of a CUDA graph.

At a small batch no kernel fills the card, so the parts run side by side in the time of one.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

_MOST_BRANCHES = 8


class _Branching(threading.local):
    def __init__(self) -> None:
        self.idle: list[torch.cuda.Stream] = []


_branching = _Branching()


@functools.cache
def _streams(device: int) -> list[torch.cuda.Stream]:
    """Always the same ones, as the allocator and cuBLAS keep memory for each."""
    return [torch.cuda.Stream(device) for _ in range(_MOST_BRANCHES)]


@contextlib.contextmanager
def branching() -> Iterator[None]:
    """Lets `side_by_side` use other streams while a graph is captured. It must span the backward too."""
    saved = []

    def keep(tensor: Tensor) -> Tensor:
        # Freed in the backward, its memory could be reused on its own stream while another still reads it.
        saved.append(tensor.detach())
        return saved[-1]

    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        _branching.idle = list(_streams(torch.cuda.current_device()))
        try:
            with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
                yield
        finally:
            _branching.idle = []
    else:
        yield


def side_by_side(parts: Sequence[Callable[[], Any]]) -> list[Any]:
    """The results of calls that do not depend on each other. Outside `branching`, they simply run in turn."""
    if torch.compiler.is_compiling() or len(_branching.idle) < len(parts) - 1 or len(parts) < 2:
        return [part() for part in parts]
    main, streams = torch.cuda.current_stream(), [_branching.idle.pop() for _ in parts[1:]]
    for stream in streams:
        stream.wait_stream(main)
    try:
        results = [parts[0]()]
        for stream, part in zip(streams, parts[1:], strict=True):
            with torch.cuda.stream(stream):
                results.append(part())
    finally:
        for stream in reversed(streams):
            main.wait_stream(stream)
            _branching.idle.append(stream)
    return results
