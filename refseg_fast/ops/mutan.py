"""The pointwise part of LSCM's Mutan fusion."""

from typing import Any

import torch
from torch import Tensor

from refseg_fast.ops.backend import Sizes
from refseg_fast.ops.cases import Draw, Inputs, Shape
from refseg_fast.ops.choice import Kernel
from refseg_fast.ops.formulas import normalized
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

    Examples:
        >>> vision, language = torch.randn(1, 100, 5 * 32), torch.randn(3, 5, 32)  # One image, three phrases.
        >>> ops.mutan(vision, language, torch.tensor([0, 0, 0])).shape
        torch.Size([3, 100, 32])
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
    return (normalized(total.tanh()) * length).to(vision.dtype)


def _fake(vision: Tensor, language: Tensor, *_: object) -> Tensor:
    return vision.new_empty(language.shape[0], vision.shape[1], language.shape[2])


def _sizes(vision: Tensor, language: Tensor, *_: Any, **__: Any) -> Sizes:
    return Sizes(language.shape[0], 1, vision.shape[1], language.shape[2])


def _case(draw: Draw) -> Inputs:
    vision = draw.normal(draw.batch, draw.rows, 5 * draw.channels)
    language = draw.normal(2 * draw.batch, 5, draw.channels, spread=0.5)
    # Out of order, and with the last of several images unused.
    return [vision, language, draw.integers(0, max(draw.batch - 1, 1), 2 * draw.batch)], {"length": 3.0}


_OPERATOR = Operator(
    "mutan",
    differentiable=["vision", "language"],
    others=["Tensor image_index"],
    options=["float length"],
    results=["fused"],
    formula=_formula,
    fake=_fake,
    sizes=_sizes,
    cases={"mutan": _case},
    kernels={"cpu": Kernel(), "triton": Kernel(most_channels=4096)},
    trial_shape=Shape(batch=3, words=1, rows=300, channels=264),
)
