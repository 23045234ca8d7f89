"""VLT Eq. 2-3."""

from torch import Tensor

from refseg_fast.ops.formulas import factor, real_rows, softmax_over_words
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
    return (weights @ factor(real_rows(values, word_mask))).to(values.dtype), weights.to(values.dtype)


def word_attention_fake(queries: Tensor, keys: Tensor, values: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    leading = queries.shape[:-1]
    return queries.new_empty(*leading, values.shape[-1]), queries.new_empty(*leading, keys.shape[-2])


_OPERATOR = Operator(
    "query_attention",
    differentiable=["queries", "keys", "values"],
    others=["Tensor? word_mask"],
    options=["float scale"],
    results=["output", "weights"],
    formula=_formula,
    fake=word_attention_fake,
)
