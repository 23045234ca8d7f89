"""Which backend a call takes."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from refseg_fast._torch_private import is_any_autocast_enabled, is_exporting, is_transforming
from refseg_fast.ops import registry, trials
from refseg_fast.ops.backend import Backend, Sizes
from refseg_fast.ops.inputs import follow_autocast
from refseg_fast.ops.registry import BACKENDS, OPERATORS, BackendError, request


@dataclass(slots=True)
class Kernel:
    """What is particular to one backend's kernel for one operator."""

    loses: Callable[[Sizes, torch.dtype], bool] | None = None
    """For which calls the default passes over it, as it is slower than what follows it."""
    most_channels: int | None = None


def backend_for(operator: str | Callable[..., Any], *inputs: Tensor | None, **options: Any) -> str:
    """The backend that `operator(*inputs, **options)` would take. The operator may be given by name.

    Examples:
        >>> ops.backend_for(ops.gather, torch.randn(2, 5, 64), torch.randn(2, 100, 64))
        'cpu'
    """
    name = operator if isinstance(operator, str) else operator.__name__
    if name == "tree_adjacency":
        name, inputs = "propagate", (*inputs[:2], *inputs[1:])
    if name not in OPERATORS:
        raise ValueError(f"unknown operator {name!r}: choose from {', '.join(sorted(OPERATORS))}")
    found = OPERATORS[name]
    like: Any = inputs[found.dtype_input]
    # One element is enough to see what autocast would do.
    dtype = follow_autocast(like.new_empty(()))[0].dtype if is_any_autocast_enabled() else like.dtype
    backend = choose(found, found.sizes(*inputs, **options), like, dtype)
    return "torch" if backend is None else backend.name


def choose(operator: Any, sizes: Sizes, like: Tensor, dtype: torch.dtype) -> Backend | None:
    """The backend for a call on the device of `like`, or None for the formula."""
    named = request.name
    # An exported program must run without this package. This comes first, as a look at a size would fix it.
    if named is None and is_exporting():
        return None
    empty = sizes.batch == 0 or sizes.words == 0 or sizes.rows == 0 or sizes.channels == 0
    if named is not None:
        if named not in operator.kernels:
            return None
        if reason := _refusal(BACKENDS[named], operator.kernels[named], sizes, like, dtype):
            raise BackendError(f"the {named} backend cannot run {operator.name}: {reason}")
        return None if empty else BACKENDS[named]
    if empty:
        return None

    only = registry.ONLY_BACKEND
    chosen = (only,) if only else trials.ranking(operator.name, like.device, dtype) if like.is_cuda else ()
    for name in chosen or operator.kernels:
        if name not in operator.kernels:
            return None
        backend, kernel = BACKENDS[name], operator.kernels[name]
        if _refusal(backend, kernel, sizes, like, dtype):
            continue
        if not chosen and kernel.loses is not None and kernel.loses(sizes, dtype):
            continue
        if not backend.needs_trial or trials.is_trusted(
            operator.name, name, like.device, dtype, torch.compiler.is_compiling()
        ):
            return backend
    return None


def _refusal(backend: Backend, kernel: Kernel, sizes: Sizes, like: Tensor, dtype: torch.dtype) -> str | None:
    if backend.unusable is not None:
        return backend.unusable
    if not (like.is_cpu if backend.device_type == "cpu" else like.is_cuda):
        return f"it takes {backend.device_type} tensors, and these are on {like.device}"
    if dtype not in backend.dtypes:
        return f"it takes {backend.dtypes}, not {dtype}"
    if is_transforming():
        return "torch.func transforms and forward-mode derivatives need the torch backend"
    if kernel.most_channels is not None and sizes.channels > kernel.most_channels:
        return f"it takes at most {kernel.most_channels} channels"
    return backend.refusal(sizes, like.device, dtype)
