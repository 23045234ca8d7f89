"""The pointwise part of LSCM's Mutan fusion."""

import torch
from torch import Tensor

from refseg_fast.ops.formulas import unit_length
from refseg_fast.ops.inputs import check_alike, follow_autocast, shape_error
from refseg_fast.ops.operator import Operator


def mutan(vision: Tensor, language: Tensor, image_index: Tensor, *, length: float = 1.0) -> Tensor:
    """tanh(Σ over heads of tanh(vision) ⊙ language), each pixel normalised to `length`.

    Args:
        vision: `[I,N,H·C]`, the H heads of I images.
        language: `[E,H,C]`.
        image_index: integer `[E]`, each expression's image.

    Returns:
        `[E,N,C]`.
    """
    vision, language = follow_autocast(vision, language)
    v, s = vision.shape, language.shape
    if len(v) != 3 or len(s) != 3 or v[2] != s[1] * s[2] or image_index.shape != s[:1]:
        expected = "vision [I,N,H·C], language [E,H,C] and image_index [E]"
        raise shape_error("mutan", expected, vision, language, image_index)
    check_alike("mutan", vision, language)
    return _OPERATOR(vision, language, image_index.long(), float(length))


def _formula(vision: Tensor, language: Tensor, image_index: Tensor, length: float) -> Tensor:
    heads = vision.tanh().unflatten(2, language.shape[1:]).index_select(0, image_index)
    total = (heads * language[:, None]).sum(2, dtype=torch.promote_types(vision.dtype, torch.float32))
    return (unit_length(total.tanh()) * length).to(vision.dtype)


def _fake(vision: Tensor, language: Tensor, *_: object) -> Tensor:
    return vision.new_empty(language.shape[0], vision.shape[1], language.shape[2])


_OPERATOR = Operator(
    "mutan",
    differentiable=["vision", "language"],
    others=["Tensor image_index"],
    options=["float length"],
    results=["fused"],
    formula=_formula,
    fake=_fake,
)
