"""Checks and conversions that the operators share. They run on every call, so the good case is short."""

import torch
from torch import Tensor

from refseg_fast._torch_private import is_any_autocast_enabled
from refseg_fast.ops.formulas import is_autocast


def follow_autocast(*tensors: Tensor) -> tuple[Tensor, ...]:
    """Casts as autocast would for a matrix product: to the user's dtype, leaving float64 alone."""
    if not (is_any_autocast_enabled() and is_autocast(tensors[0])):
        return tensors
    dtype = torch.get_autocast_dtype(tensors[0].device.type)
    return tuple(t.to(dtype) if t.is_floating_point() and t.dtype != torch.float64 else t for t in tensors)


def check_alike(operator: str, first: Tensor, *others: Tensor) -> None:
    dtype, on_cpu = first.dtype, first.is_cpu
    for tensor in others:
        if tensor.dtype != dtype or not dtype.is_floating_point:
            raise TypeError(f"{operator} needs inputs of one floating dtype, got {dtype} and {tensor.dtype}")
        # Comparing devices takes four times as long as asking for the CPU.
        if not (on_cpu and tensor.is_cpu) and tensor.device != first.device:
            raise ValueError(f"{operator} needs inputs on one device, got {first.device} and {tensor.device}")


def shape_error(operator: str, expected: str, *tensors: Tensor) -> ValueError:
    return ValueError(f"{operator} expects {expected}, got {', '.join(str(list(t.shape)) for t in tensors)}")


def check_per_word(operator: str, name: str, values: Tensor, words: Tensor) -> None:
    """Checks that `values` is `[B,T]` and on the device of `words`, `[B,...,T,C]`."""
    shape = words.shape
    if values.shape != (shape[0], shape[-2]):
        raise shape_error(operator, f"{name} [B,T] = {[shape[0], shape[-2]]}", values)
    if not (values.is_cpu and words.is_cpu) and values.device != words.device:
        raise ValueError(f"{operator} needs {name} on {words.device}, got {values.device}")


def check_per_channel(operator: str, rows: Tensor, *vectors: Tensor) -> list[Tensor]:
    """Checks `rows [B,N,C]` and vectors `[C]`, which it returns in float32 at least."""
    if rows.dim() != 3 or not rows.is_floating_point():
        raise shape_error(operator, "floating rows [B,N,C]", rows)
    shape, device, dtype = rows.shape[2:], rows.device, torch.promote_types(rows.dtype, torch.float32)
    for vector in vectors:
        if vector.shape != shape or vector.device != device:
            raise shape_error(operator, "rows [B,N,C] and vectors [C] on one device", rows, *vectors)
    return [vector if vector.dtype == dtype else vector.to(dtype) for vector in vectors]


def boolean_mask(operator: str, word_mask: Tensor | None, words: Tensor) -> Tensor | None:
    if word_mask is None:
        return None
    check_per_word(operator, "word_mask", word_mask, words)
    return word_mask if word_mask.dtype == torch.bool else word_mask != 0


def score_scale(scale: float | None, channels: int) -> float:
    return (channels or 1) ** -0.5 if scale is None else float(scale)
