"""A linear layer over a batch's few words, where reading the weight is most of the work."""

import functools
from typing import Any

from torch import Tensor

from refseg_fast.ops.backend import Sizes, long_in_bfloat16
from refseg_fast.ops.cases import Draw, Inputs
from refseg_fast.ops.choice import Kernel
from refseg_fast.ops.formulas import real_rows
from refseg_fast.ops.inputs import boolean_mask, check_alike, follow_autocast, shape_error
from refseg_fast.ops.operator import Operator


def word_linear(
    words: Tensor, weight: Tensor, *, word_mask: Tensor | None = None, transposed: bool = False
) -> Tensor:
    """A linear layer without a bias, which is quick on a few words and skips the padded ones.

    Args:
        words: `[B,T,C]`.
        weight: `[D,C]`, as in `F.linear`, or `[C,D]` with `transposed`.
        word_mask: `[B,T]`, True for a real word.

    Returns:
        `[B,T,D]`.

    Examples:
        >>> ops.word_linear(torch.randn(2, 5, 64), torch.randn(32, 64)).shape
        torch.Size([2, 5, 32])
    """
    words, weight = follow_autocast(words, weight)
    if words.dim() != 3 or weight.dim() != 2 or words.shape[2] != weight.shape[0 if transposed else 1]:
        raise shape_error("word_linear", "words [B,T,C] and a weight that fits them", words, weight)
    check_alike("word_linear", words, weight)
    word_mask = boolean_mask("word_linear", word_mask, words)
    # The kernel sees one long sentence.
    flat_mask = None if word_mask is None else word_mask.flatten()[None]
    result = _OPERATOR(words.flatten(0, 1)[None], weight[None], flat_mask, transposed)
    return result.view(*words.shape[:2], result.shape[2])


def _formula(words: Tensor, weight: Tensor, word_mask: Tensor | None, transposed: bool) -> Tensor:
    matrix = weight.squeeze(0)
    return real_rows(real_rows(words, word_mask) @ (matrix if transposed else matrix.T), word_mask)


def _fake(words: Tensor, weight: Tensor, word_mask: Tensor | None, transposed: bool) -> Tensor:
    return words.new_empty(*words.shape[:2], weight.shape[2 if transposed else 1])


def _sizes(words: Tensor, weight: Tensor, word_mask: Tensor | None = None, *_: Any, **__: Any) -> Sizes:
    return Sizes(1, words.shape[0] * words.shape[1], weight.shape[-2], weight.shape[-1], word_mask)


def _case(draw: Draw, transposed: bool = False) -> Inputs:
    words = draw.normal(draw.batch, draw.words, draw.rows if transposed else draw.channels)
    options = {"word_mask": draw.word_mask, "transposed": transposed}
    return [words, draw.normal(draw.rows, draw.channels)], options


_OPERATOR = Operator(
    "word_linear",
    differentiable=["words", "weight"],
    others=["Tensor? word_mask"],
    options=["bool transposed"],
    results=["result"],
    formula=_formula,
    fake=_fake,
    sizes=_sizes,
    cases={"word_linear": _case, "word_linear_transposed": functools.partial(_case, transposed=True)},
    kernels={"cpu": Kernel(long_in_bfloat16(32, with_dot_products=128))},
)
