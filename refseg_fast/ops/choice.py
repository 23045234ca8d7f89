"""Which backend a call takes."""

import contextlib
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

from refseg_fast.ops.backend import CORE_OPERATORS, Backend, CpuBackend
from refseg_fast.ops.cuda import CudaBackend
from refseg_fast.ops.inputs import follow_autocast
from refseg_fast.ops.triton import TritonBackend

CPU = CpuBackend()
BACKENDS: dict[str, Backend] = {"cpu": CPU, "cuda": CudaBackend(), "triton": TritonBackend()}

# For CUDA tensors, fastest first. Reasoned, not yet measured: the small operators are bound by their launch,
# which is cheaper in CUDA, and at 20 words the large ones need Triton's tensor cores.
GPU_PREFERENCE = {
    "query_attention": ("cuda", "triton"),
    "propagate": ("cuda", "triton"),
    "gather": ("triton", "cuda"),
    "distribute": ("triton", "cuda"),
}
# True float32 has no tensor cores, which leaves CUDA's advantage: it skips padded words.
GPU_FLOAT32_PREFERENCE = dict.fromkeys(GPU_PREFERENCE, ("cuda", "triton"))

if CPU.unusable:
    warnings.warn(f"refseg_fast runs on the CPU without its kernels, because {CPU.unusable}", stacklevel=2)


class BackendError(RuntimeError):
    """The backend that was asked for by name cannot run a call."""


class _Request(threading.local):
    def __init__(self) -> None:
        self.name: str | None = None


_request = _Request()


@contextlib.contextmanager
def use_backend(name: str | None) -> Iterator[None]:
    """Runs this thread's operators on "cpu", "cuda", "triton" or "torch"; None is the fastest that can run.

    A call that the named backend cannot take raises `BackendError`. A backward takes its forward's backend.
    """
    if name is not None and name != "torch" and name not in BACKENDS:
        raise ValueError(f"unknown backend {name!r}: choose from {', '.join([*BACKENDS, 'torch'])}")
    previous, _request.name = _request.name, name
    try:
        yield
    finally:
        _request.name = previous


def requested_backend() -> str | None:
    return _request.name


def backend_for(operator: str | Callable[..., Any], *inputs: torch.Tensor, **options: Any) -> str:
    """The backend that `operator(*inputs, **options)` would take. The operator may be given by name."""
    name = operator if isinstance(operator, str) else operator.__name__
    if name == "tree_adjacency":
        name, inputs = "propagate", (*inputs[:2], inputs[0][..., :0], *inputs[2:])
    if name not in CPU.operators:
        raise ValueError(f"unknown operator {name!r}: choose from {', '.join(sorted(CPU.operators))}")
    word_mask = options.get("word_mask")
    deciding = (None if word_mask is None else word_mask.bool(), bool(options.get("normalize")))
    backend = choose(name, (*follow_autocast(*inputs[:2]), *inputs[2:], *deciding * (len(inputs) > 1)))
    return "torch" if backend is None else backend.name


def choose(operator: str, inputs: Sequence[Any]) -> Backend | None:
    """The kernels for a call, or None for the torch formula."""
    if len(inputs) == 1:
        inputs = (inputs[0], inputs[0])
    requested = _request.name
    if requested is None:
        if inputs[1].is_cpu:
            runs = _refusal(CPU, operator, inputs) is None
            return CPU if runs and not CPU.is_slower_than_torch(operator, inputs) else None
        preference = GPU_FLOAT32_PREFERENCE if inputs[1].dtype == torch.float32 else GPU_PREFERENCE
        for name in preference.get(operator, ()):
            if _refusal(BACKENDS[name], operator, inputs) is None:
                return BACKENDS[name]
        return None
    # The models' helper operators have no GPU kernels, and must not stop a model that names a GPU backend.
    if requested == "torch" or not (operator in CORE_OPERATORS or operator in BACKENDS[requested].operators):
        return None
    reason = _refusal(BACKENDS[requested], operator, inputs)
    if reason is not None:
        raise BackendError(f"the {requested} backend cannot run {operator}: {reason}")
    return BACKENDS[requested] if inputs[0].numel() and inputs[1].numel() else None


def _refusal(backend: Backend, operator: str, inputs: Sequence[Any]) -> str | None:
    # Every operator's second input has the dtype that it computes in.
    tensor = inputs[1]
    if backend.unusable is not None:
        return backend.unusable
    if not (tensor.is_cpu if backend.device_type == "cpu" else tensor.is_cuda):
        return f"it takes {backend.device_type} tensors, and these are on {tensor.device}"
    if tensor.dtype not in backend.dtypes:
        return f"it takes {backend.dtypes}, not {tensor.dtype}"
    if torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0:
        return "torch.func transforms and forward-mode derivatives need the torch backend"
    if inputs[0].numel() == 0 or tensor.numel() == 0:
        # Nothing to compute: the formula gives the empty or zero results, under any backend.
        return "the input is empty" if _request.name is None else None
    return backend.refusal(operator, inputs)
