"""LSCM Eq. 1-3."""

from typing import Any

import torch
from torch import Tensor

from refseg_fast.ops.backend import Sizes, in_float32, long_in_bfloat16
from refseg_fast.ops.cases import Draw, Inputs
from refseg_fast.ops.choice import Kernel
from refseg_fast.ops.formulas import for_product, real_rows, widened
from refseg_fast.ops.inputs import boolean_mask, check_alike, follow_autocast, score_scale, shape_error
from refseg_fast.ops.operator import Operator


def gather(
    words: Tensor, pixels: Tensor, *, word_mask: Tensor | None = None, scale: float | None = None
) -> tuple[Tensor, Tensor]:
    """Each word takes a weighted mean of the pixels.

    Args:
        words: `[B,T,C]`.
        pixels: `[B,N,C]`.
        word_mask: `[B,T]`, True for a real word.
        scale: multiplies the scores; 1/√C by default.

    Returns:
        `nodes [B,T,C]` = attention·pixels, and `attention [B,T,N]` = softmax(scale·words·pixelsᵀ), which is
        float32 for half-precision inputs too.

    Examples:
        >>> nodes, attention = ops.gather(torch.randn(2, 5, 64), torch.randn(2, 100, 64))
        >>> nodes.shape, attention.shape
        (torch.Size([2, 5, 64]), torch.Size([2, 5, 100]))
    """
    words, pixels = follow_autocast(words, pixels)
    w, p = words.shape, pixels.shape
    if len(w) != 3 or len(p) != 3 or w[0] != p[0] or w[2] != p[2]:
        raise shape_error("gather", "words [B,T,C] and pixels [B,N,C]", words, pixels)
    check_alike("gather", words, pixels)
    return _OPERATOR(words, pixels, boolean_mask("gather", word_mask, words), score_scale(scale, w[2]))


def _formula(words: Tensor, pixels: Tensor, word_mask: Tensor | None, scale: float) -> tuple[Tensor, Tensor]:
    pixels = for_product(pixels)
    scores = widened(pixels @ for_product(real_rows(words, word_mask)).mT).mT * scale
    attention = real_rows(scores.softmax(-1), word_mask)
    return real_rows(attention.to(pixels.dtype) @ pixels, word_mask).to(words.dtype), attention


def _fake(words: Tensor, pixels: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    return words.new_empty(words.shape), words.new_empty(
        *words.shape[:2], pixels.shape[1], dtype=torch.float32
    )


def _sizes(words: Tensor, pixels: Tensor, word_mask: Tensor | None = None, *_: Any, **__: Any) -> Sizes:
    batch, rows, channels = pixels.shape
    return Sizes(batch, words.shape[1], rows, channels, word_mask)


def _case(draw: Draw) -> Inputs:
    words = draw.normal(draw.batch, draw.words, draw.channels, spread=2)
    return [words, draw.normal(draw.batch, draw.rows, draw.channels)], {"word_mask": draw.word_mask}


_OPERATOR = Operator(
    "gather",
    differentiable=["words", "pixels"],
    others=["Tensor? word_mask"],
    options=["float scale"],
    results=["nodes", "attention"],
    formula=_formula,
    fake=_fake,
    kept_results=["nodes", "attention"],
    sizes=_sizes,
    cases={"gather": _case},
    kernels={"cpu": Kernel(long_in_bfloat16(56)), "triton": Kernel(in_float32), "cuda": Kernel()},
)
