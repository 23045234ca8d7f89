"""The operators and backends that there are, and the backend that the user has asked for."""

import contextlib
import os
import threading
import warnings
from collections.abc import Iterator
from typing import Any

from refseg_fast.errors import InputError
from refseg_fast.ops.backend import Backend, CpuBackend
from refseg_fast.ops.cuda import CudaBackend
from refseg_fast.ops.triton import TritonBackend

CPU = CpuBackend()
BACKENDS: dict[str, Backend] = {"cpu": CPU, "cuda": CudaBackend(), "triton": TritonBackend()}
OPERATORS: dict[str, Any] = {}
"""Each `Operator` adds itself."""

ONLY_BACKEND = os.environ.get("REFSEG_FAST_BACKEND", "").strip().lower() or None
"""If it is set, the default is this backend wherever it can run, and otherwise the formula."""
if ONLY_BACKEND not in (None, "torch", *BACKENDS):
    raise InputError(f"REFSEG_FAST_BACKEND is {ONLY_BACKEND!r}: choose from {', '.join(BACKENDS)}, torch")
if ONLY_BACKEND in BACKENDS and BACKENDS[ONLY_BACKEND].unusable:
    raise InputError(
        f"REFSEG_FAST_BACKEND is {ONLY_BACKEND}, but {BACKENDS[ONLY_BACKEND].unusable}: unset it"
    )
if CPU.unusable and ONLY_BACKEND is None:
    warnings.warn(f"refseg_fast runs on the CPU without its kernels, because {CPU.unusable}", stacklevel=2)


class BackendError(RuntimeError):
    """The backend that was asked for by name cannot run a call."""


class _Request(threading.local):
    def __init__(self) -> None:
        self.name: str | None = None


request = _Request()


@contextlib.contextmanager
def use_backend(name: str | None) -> Iterator[None]:
    """Runs this thread's operators on "cpu", "cuda", "triton" or "torch"; None is the fastest that can run.

    A call that the named backend's kernel cannot take raises `BackendError`. An operator for which that
    backend has no kernel runs its formula. A backward takes its forward's backend.

    Examples:
        >>> with ops.use_backend("torch"):
        ...     ops.backend_for("gather", torch.randn(2, 5, 64), torch.randn(2, 100, 64))
        'torch'
    """
    if name is not None and name != "torch" and name not in BACKENDS:
        raise ValueError(f"unknown backend {name!r}: choose from {', '.join([*BACKENDS, 'torch'])}")
    previous, request.name = request.name, name
    try:
        yield
    finally:
        request.name = previous
