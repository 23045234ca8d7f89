"""Pieces of the plain-torch formulas that several operators share."""

import contextlib

import torch
from torch import Tensor

SMALLEST_NORM = 1e-6


def is_autocast(tensor: Tensor) -> bool:
    # A list, as torch 2.11 cannot compile is_autocast_available.
    return tensor.device.type in ("cpu", "cuda", "mps", "xpu") and torch.is_autocast_enabled(
        tensor.device.type
    )


def without_autocast(tensor: Tensor) -> contextlib.AbstractContextManager[object]:
    return (
        torch.autocast(tensor.device.type, enabled=False) if is_autocast(tensor) else contextlib.nullcontext()
    )


def widened(tensor: Tensor) -> Tensor:
    """In float32 at least."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def for_product(tensor: Tensor) -> Tensor:
    """As it enters a matrix product. Those accumulate in float32, but a float16 result could overflow."""
    return tensor.float() if tensor.dtype == torch.float16 else tensor


def real_rows(rows: Tensor, word_mask: Tensor | None) -> Tensor:
    """Zeroes the padded rows of `[B,...,T,C]`. It selects, as a product with zero would keep NaN."""
    if word_mask is None:
        return rows
    return torch.where(word_mask[:, None, :, None] if rows.dim() == 4 else word_mask[:, :, None], rows, 0)


def softmax_over_words(queries: Tensor, keys: Tensor, word_mask: Tensor | None, scale: float) -> Tensor:
    scores = for_product(queries) @ (for_product(real_rows(keys, word_mask)) * scale).mT
    if word_mask is None:
        return scores.softmax(-1)
    real = word_mask[:, None, None, :] if scores.dim() == 4 else word_mask[:, None, :]
    # A finite filler keeps a sentence with no real word from giving NaN.
    return torch.where(real, torch.where(real, scores, torch.finfo(scores.dtype).min).softmax(-1), 0)


def normalized(tensor: Tensor, dim: int = -1) -> Tensor:
    """Divides by max(L2 norm, 1e-6), in float32 at least."""
    return torch.nn.functional.normalize(widened(tensor), dim=dim, eps=SMALLEST_NORM).to(tensor.dtype)
