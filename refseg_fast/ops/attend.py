"""Attention whose weights nobody reads, for VLT's transformer."""

import dataclasses

import torch.nn.functional as F
from torch import Tensor

from refseg_fast.ops.cases import Shape
from refseg_fast.ops.choice import Kernel
from refseg_fast.ops.formulas import real_rows
from refseg_fast.ops.operator import Operator
from refseg_fast.ops.query_attention import (
    checked_inputs,
    word_attention_case,
    word_attention_fake,
    word_attention_sizes,
)


def attend(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    *,
    word_mask: Tensor | None = None,
    scale: float | None = None,
) -> Tensor:
    """The output `[B,Q,D]` of `query_attention` alone, for the same arguments.

    A CPU runs the same kernel, and other devices run torch's `scaled_dot_product_attention`.

    Examples:
        >>> queries, words = torch.randn(2, 8, 16, 32), torch.randn(2, 8, 5, 32)  # Eight heads.
        >>> ops.attend(queries, words, words).shape
        torch.Size([2, 8, 16, 32])
    """
    return _OPERATOR(*checked_inputs("attend", queries, keys, values, word_mask, scale))


def _formula(queries: Tensor, keys: Tensor, values: Tensor, word_mask: Tensor | None, scale: float) -> Tensor:
    mask = None if word_mask is None else word_mask[:, None, None] if keys.dim() == 4 else word_mask[:, None]
    keys, values = real_rows(keys, word_mask), real_rows(values, word_mask)
    return F.scaled_dot_product_attention(queries, keys, values, mask, scale=scale)


_OPERATOR = Operator(
    "attend",
    differentiable=["queries", "keys", "values"],
    others=["Tensor? word_mask"],
    options=["float scale"],
    results=["output"],
    formula=_formula,
    fake=lambda *inputs: word_attention_fake(*inputs)[0],
    sizes=word_attention_sizes,
    cases={"attend": lambda draw: word_attention_case(dataclasses.replace(draw, heads=2))},
    kernels={"cpu": Kernel()},
    trial_shape=Shape(batch=3, words=90, rows=200, channels=32),
)
