"""What follows a convolution in a frozen network, in one pass."""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

from refseg_fast.ops.backend import row_sizes
from refseg_fast.ops.cases import Draw, Inputs, Shape
from refseg_fast.ops.choice import Kernel
from refseg_fast.ops.formulas import widened
from refseg_fast.ops.inputs import check_alike, check_per_channel, shape_error
from refseg_fast.ops.operator import Operator


def frozen_norm(
    rows: Tensor,
    mean: Tensor,
    variance: Tensor,
    weight: Tensor,
    bias: Tensor,
    shortcut: Tensor | None = None,
    *,
    eps: float = 1e-5,
    slope: float = 1.0,
    shortcut_last: bool = False,
) -> Tensor:
    """Batch norm with given statistics, plus a shortcut, through a leaky ReLU. The dtype stays.

    The kernels have no backward, so a call that needs gradients runs the formula.

    Args:
        rows: `[B,N,C]`.
        mean: `[C]`, like the variance, the weight and the bias.
        shortcut: `[B,N,C]`.
        slope: of the activation below zero: 0 is ReLU, and 1 none.
        shortcut_last: adds the shortcut after the activation (Darknet), and not before it (ResNet).

    Returns:
        `[B,N,C]`.

    Examples:
        >>> zeros, ones = torch.zeros(32), torch.ones(32)
        >>> ops.frozen_norm(torch.randn(2, 100, 32), zeros, ones, ones, zeros, slope=0).shape
        torch.Size([2, 100, 32])
    """
    vectors = check_per_channel("frozen_norm", rows, mean, variance, weight, bias)
    if shortcut is not None:
        if shortcut.shape != rows.shape:
            raise shape_error("frozen_norm", "rows and a shortcut of one shape", rows, shortcut)
        check_alike("frozen_norm", rows, shortcut)
    inputs = (rows, *vectors, shortcut)
    options = (float(eps), float(slope), shortcut_last)
    if torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in inputs):
        return _OPERATOR.by_formula(*inputs, *options)
    return _OPERATOR(*inputs, *options)


def _formula(
    rows: Tensor,
    mean: Tensor,
    variance: Tensor,
    weight: Tensor,
    bias: Tensor,
    shortcut: Tensor | None,
    eps: float,
    slope: float,
    shortcut_last: bool,
) -> Tensor:
    total = torch.addcmul(bias, widened(rows) - mean, weight * (variance + eps).rsqrt())
    if shortcut is not None and not shortcut_last:
        total = total + shortcut
    total = F.leaky_relu(total, slope)
    if shortcut is not None and shortcut_last:
        total = total + shortcut
    return total.to(rows.dtype)


def _case(draw: Draw, slope: float = 0.0, shortcut: str | None = None) -> Inputs:
    rows, shortcuts = draw.normal(2, draw.batch, draw.rows, draw.channels)
    mean, deviation, weight, bias = draw.weights(4, draw.channels)
    inputs = [rows, mean, deviation.square() + 0.1, weight, bias]
    return [*inputs, shortcuts] if shortcut else inputs, {"slope": slope, "shortcut_last": shortcut == "last"}


_OPERATOR = Operator(
    "frozen_norm",
    differentiable=[],
    others=[
        "Tensor rows",
        "Tensor mean",
        "Tensor variance",
        "Tensor weight",
        "Tensor bias",
        "Tensor? shortcut",
    ],
    options=["float eps", "float slope", "bool shortcut_last"],
    results=["activated"],
    formula=_formula,
    fake=lambda rows, *_: rows.new_empty(rows.shape),
    sizes=row_sizes,
    cases={
        "frozen_norm": _case,
        "frozen_norm_resnet": functools.partial(_case, shortcut="first"),
        "frozen_norm_darknet": functools.partial(_case, slope=0.1, shortcut="last"),
    },
    kernels={"cpu": Kernel(), "triton": Kernel()},
    trial_shape=Shape(batch=3, words=1, rows=300, channels=264),
    typical_shape=Shape(batch=32, words=1, rows=2704, channels=256),
)
