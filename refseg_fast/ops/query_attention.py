"""VLT Eq. 2-3."""

from typing import Any

from torch import Tensor

from refseg_fast.ops.backend import Sizes, long_in_bfloat16
from refseg_fast.ops.cases import Draw, Inputs, Shape
from refseg_fast.ops.choice import Kernel
from refseg_fast.ops.formulas import for_product, real_rows, softmax_over_words
from refseg_fast.ops.inputs import boolean_mask, check_alike, follow_autocast, score_scale, shape_error
from refseg_fast.ops.operator import Operator


def query_attention(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    *,
    word_mask: Tensor | None = None,
    scale: float | None = None,
) -> tuple[Tensor, Tensor]:
    """Each query takes a weighted mean of the real words.

    Args:
        queries: `[B,Q,C]`. All three may instead have a head axis after B.
        keys: `[B,T,C]`.
        values: `[B,T,D]`.
        word_mask: `[B,T]`, True for a real word.
        scale: multiplies the scores; 1/√C by default.

    Returns:
        `output [B,Q,D]` = weights·values, and `weights [B,Q,T]` = softmax(scale·queries·keysᵀ).

    Examples:
        >>> queries, words = torch.randn(2, 16, 64), torch.randn(2, 5, 64)
        >>> output, weights = ops.query_attention(queries, words, words)
        >>> output.shape, weights.shape
        (torch.Size([2, 16, 64]), torch.Size([2, 16, 5]))
    """
    return _OPERATOR(*checked_inputs("query_attention", queries, keys, values, word_mask, scale))


def checked_inputs(
    operator: str,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    word_mask: Tensor | None,
    scale: float | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor | None, float]:
    queries, keys, values = follow_autocast(queries, keys, values)
    q, k, v = tuple(queries.shape), tuple(keys.shape), tuple(values.shape)
    if not 3 <= len(q) == len(k) <= 4 or q[:-2] != k[:-2] or q[-1] != k[-1] or k[:-1] != v[:-1]:
        expected = "queries [B,Q,C], keys [B,T,C] and values [B,T,D], or all with a head axis after B"
        raise shape_error(operator, expected, queries, keys, values)
    check_alike(operator, queries, keys, values)
    return queries, keys, values, boolean_mask(operator, word_mask, keys), score_scale(scale, q[-1])


def _formula(
    queries: Tensor, keys: Tensor, values: Tensor, word_mask: Tensor | None, scale: float
) -> tuple[Tensor, Tensor]:
    weights = softmax_over_words(queries, keys, word_mask, scale)
    return (weights @ for_product(real_rows(values, word_mask))).to(values.dtype), weights.to(values.dtype)


def word_attention_fake(queries: Tensor, keys: Tensor, values: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    leading = queries.shape[:-1]
    return queries.new_empty(*leading, values.shape[-1]), queries.new_empty(*leading, keys.shape[-2])


def word_attention_sizes(
    queries: Tensor, keys: Tensor, values: Tensor, word_mask: Tensor | None = None, *_: Any, **__: Any
) -> Sizes:
    q, v = queries.shape, values.shape
    rows = q[1] * q[2] if len(q) == 4 else q[1]
    # Without the keys' channels there is nothing for a kernel to do.
    return Sizes(q[0], v[-2], rows, v[-1] if v[-1] > q[-1] > 0 else q[-1], word_mask)


def word_attention_case(draw: Draw) -> Inputs:
    leading = (draw.batch, draw.heads) if draw.heads else (draw.batch,)
    queries = draw.normal(*leading, draw.rows, draw.channels, spread=2)
    keys = draw.normal(*leading, draw.words, draw.channels)
    values = draw.normal(*leading, draw.words, draw.value_channels or draw.channels)
    return [queries, keys, values], {"word_mask": draw.word_mask}


_OPERATOR = Operator(
    "query_attention",
    differentiable=["queries", "keys", "values"],
    others=["Tensor? word_mask"],
    options=["float scale"],
    results=["output", "weights"],
    formula=_formula,
    fake=word_attention_fake,
    kept_results=["weights"],
    sizes=word_attention_sizes,
    cases={"query_attention": word_attention_case},
    kernels={"cpu": Kernel(long_in_bfloat16(26)), "cuda": Kernel(), "triton": Kernel()},
    typical_shape=Shape(batch=32, words=15, rows=16, channels=256),
)
