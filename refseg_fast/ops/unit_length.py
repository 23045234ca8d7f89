"""LSCM's normalisation n."""

import functools

import torch
from torch import Tensor

from refseg_fast.ops.backend import row_sizes
from refseg_fast.ops.cases import Draw, Inputs, Shape
from refseg_fast.ops.choice import Kernel
from refseg_fast.ops.formulas import normalized
from refseg_fast.ops.inputs import shape_error
from refseg_fast.ops.operator import Operator


def unit_length(rows: Tensor, *, length: float = 1.0, appended: Tensor | None = None) -> Tensor:
    """Divides each row by max(its L2 norm, 1e-6), and multiplies it by `length`. The dtype stays.

    Args:
        rows: `[B,N,C]`.
        appended: `[N,K]`, constant channels to put after every sample's own, such as coordinates.

    Returns:
        `[B,N,C+K]`.

    Examples:
        >>> ops.unit_length(torch.tensor([[[3.0, 4.0]]]))
        tensor([[[0.6000, 0.8000]]])
    """
    if rows.dim() != 3 or not rows.is_floating_point():
        raise shape_error("unit_length", "floating rows [B,N,C]", rows)
    if appended is not None and (appended.shape[:-1] != rows.shape[1:2] or appended.device != rows.device):
        raise shape_error("unit_length", "rows [B,N,C] and appended [N,K] on one device", rows, appended)
    return _OPERATOR(rows, None if appended is None else appended.detach(), float(length))


def _formula(rows: Tensor, appended: Tensor | None, length: float) -> Tensor:
    scaled = normalized(rows) if length == 1 else normalized(rows) * length
    if appended is None:
        return scaled
    return torch.cat([scaled, appended.to(rows.dtype).expand(rows.shape[0], -1, -1)], 2)


def _fake(rows: Tensor, appended: Tensor | None, length: float) -> Tensor:
    return rows.new_empty(*rows.shape[:2], rows.shape[2] + (0 if appended is None else appended.shape[1]))


def _case(draw: Draw, appends: bool = False) -> Inputs:
    options = {"length": 3.0, "appended": draw.weights(draw.rows, 8)} if appends else {}
    return [draw.normal(draw.batch, draw.rows, draw.channels)], options


_OPERATOR = Operator(
    "unit_length",
    differentiable=["rows"],
    others=["Tensor? appended"],
    options=["float length"],
    results=["scaled"],
    formula=_formula,
    fake=_fake,
    sizes=row_sizes,
    cases={"unit_length": _case, "unit_length_appended": functools.partial(_case, appends=True)},
    kernels={"triton": Kernel(most_channels=4096)},
    trial_shape=Shape(batch=3, words=1, rows=300, channels=520),
)
