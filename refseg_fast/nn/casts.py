"""Autocast's casts of a module's weights in a few launches, where it would make two for each tensor."""

import contextlib
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from refseg_fast._torch_private import copy_together, is_fake, is_transforming
from refseg_fast.ops.formulas import is_autocast


class _Scope(threading.local):
    def __init__(self) -> None:
        self.casts: dict[Tensor, Tensor] = {}


_scope = _Scope()


def _cast(tensors: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
    casts = [torch.empty_like(tensor, dtype=dtype) for tensor in tensors]
    copy_together(casts, tensors)
    return casts


class _CastTogether(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, dtype: torch.dtype, *weights: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        casts = _cast(weights, dtype)
        ctx.mark_non_differentiable(*(c for c, w in zip(casts, weights, strict=True) if not w.requires_grad))
        return tuple(casts)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        # One tensor with gaps, such as a slice, would make each of the others a launch of its own.
        dense = [g if _is_dense(g) else g.contiguous() for g in grads if g is not None]
        widened = iter([g.float() for g in dense] if torch.is_grad_enabled() else _cast(dense, torch.float32))
        return None, *(None if grad is None else next(widened) for grad in grads)


def is_plain_tensor(weight: Any) -> bool:
    """Not a subclass, such as a sharded or a quantised weight."""
    return type(weight) in (nn.Parameter, Tensor) or is_fake(weight)


def _is_dense(tensor: Tensor) -> bool:
    return tensor.is_contiguous() or tensor.is_contiguous(memory_format=torch.channels_last)


@contextlib.contextmanager
def cast_together(module: nn.Module, like: Tensor) -> Iterator[None]:
    """Within it, `cast_weight` has the weights of the module's linear layers and convolutions.

    Nothing outlives the context, so nothing can go stale. Within another such context, it adds nothing.
    A module may name children that it runs without autocast in `float32_layers`.
    """
    if torch.compiler.is_compiling() or not (like.is_cuda and is_autocast(like)) or _scope.casts:
        yield
        return
    modules = list(module.modules())
    uncast = {getattr(parent, name) for parent in modules for name in getattr(parent, "float32_layers", ())}
    layers = (layer for layer in modules if type(layer) in (nn.Linear, nn.Conv2d) and layer not in uncast)
    weights = [p for layer in layers for p in layer.parameters(False) if p.dtype == torch.float32]
    weights = [w for w in weights if is_plain_tensor(w) and w.device == like.device and _is_dense(w)]
    if weights and not is_transforming():
        casts = _CastTogether.apply(torch.get_autocast_dtype(like.device.type), *weights)
        _scope.casts = dict(zip(weights, casts, strict=True))
    try:
        yield
    finally:
        _scope.casts = {}


def cast_weight(weight: Any) -> Any:
    """The weight as autocast would cast it, if `cast_together` has done so, and otherwise as it is."""
    if weight is None or torch.compiler.is_compiling() or not _scope.casts or not is_autocast(weight):
        return weight
    return _scope.casts.get(weight, weight)
