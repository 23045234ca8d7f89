"""Runs another library's linear layers and attention as ours run, without changing its modules."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from refseg_fast import ops
from refseg_fast._torch_private import is_jit_tracing
from refseg_fast.nn.casts import cast_weight, is_plain_tensor
from refseg_fast.nn.layers import LARGE_WEIGHT, project


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if input.is_cpu and is_plain_tensor(weight) and weight.dim() == 2 and weight.numel() >= LARGE_WEIGHT:
        return project(input, weight, bias)
    return F.linear(input, cast_weight(weight), cast_weight(bias))


def _attention(query: Tensor, key: Tensor, value: Tensor, *more: Any, **options: Any) -> Tensor:
    """Our kernel has no dropout, and no mask over pairs."""
    given = [option for name, option in options.items() if name != "scale"]
    is_plain = not any(isinstance(option, Tensor) or option for option in (*more, *given))
    if is_plain and query.is_cpu and query.dim() == 4 and query.shape[:2] == key.shape[:2] == value.shape[:2]:
        return ops.attend(query, key, value, scale=options.get("scale"))
    return F.scaled_dot_product_attention(query, key, value, *more, **options)


_REPLACEMENTS: dict[Any, Callable[..., Tensor]] = {
    F.linear: _linear,
    F.scaled_dot_product_attention: _attention,
}


class _FastLayers(TorchFunctionMode):
    def __torch_function__(
        self, function: Callable[..., Any], _: Any, arguments: Sequence[Any] = (), options: Any = None
    ) -> Any:
        return _REPLACEMENTS.get(function, function)(*arguments, **(options or {}))


def fast_layers() -> contextlib.AbstractContextManager[Any]:
    """By our kernels on a CPU, and on a GPU with the weights that `cast_together` made.

    The layers are still called, so their hooks and adapters run. A compiler or exporter sees torch's own.
    """
    return contextlib.nullcontext() if torch.compiler.is_compiling() or is_jit_tracing() else _FastLayers()
