"""The pointwise part of LSCM's ConvLSTM."""

import torch
from torch import Tensor

from refseg_fast.ops.formulas import widened
from refseg_fast.ops.inputs import check_alike, follow_autocast, shape_error
from refseg_fast.ops.operator import Operator

NORM_EPSILON = 1e-5


def conv_lstm_cell(
    gates: Tensor, cell: Tensor, gains: Tensor, biases: Tensor, peepholes: Tensor
) -> tuple[Tensor, Tensor]:
    """One step of an LSTM with peepholes, whose five layer norms each span a whole sample.

    Args:
        gates: `[B,N,4·C]`: the candidate j, then the input, forget and output gates, before their norms.
        cell: `[B,N,C]`.
        gains: `[5,C]`, for the norms of the four gates and of the new cell.
        biases: `[5,C]`, likewise.
        peepholes: `[3,C]`, for the input, forget and output gates.

    Returns:
        The hidden state and the new cell, each `[B,N,C]`.
    """
    gates, cell = follow_autocast(gates, cell)
    channels = cell.shape[-1]
    shapes = (gates.shape, gains.shape, biases.shape, peepholes.shape)
    if cell.dim() != 3 or shapes != (
        (*cell.shape[:2], 4 * channels),
        (5, channels),
        (5, channels),
        (3, channels),
    ):
        expected = "gates [B,N,4·C], cell [B,N,C], gains and biases [5,C] and peepholes [3,C]"
        raise shape_error("conv_lstm_cell", expected, gates, cell, gains, biases, peepholes)
    check_alike("conv_lstm_cell", gates, cell)
    parameters = torch.cat([gains, biases, peepholes])[None].to(
        torch.promote_types(cell.dtype, torch.float32)
    )
    return _OPERATOR(gates, cell, parameters)


def _formula(gates: Tensor, cell: Tensor, parameters: Tensor) -> tuple[Tensor, Tensor]:
    gains, biases, peepholes = parameters[0].split([5, 5, 3])

    def norm(index: int, values: Tensor) -> Tensor:
        # Not layer_norm, which on a GPU gives a whole sample to one block.
        variance, mean = torch.var_mean(values, (1, 2), correction=0, keepdim=True)
        return torch.addcmul(biases[index], values - mean, gains[index] * (variance + NORM_EPSILON).rsqrt())

    j, i, f, o = widened(gates).unflatten(2, (4, cell.shape[2])).unbind(2)
    kept = torch.sigmoid(norm(2, f + peepholes[1] * cell) + 1) * cell
    raw = kept + torch.sigmoid(norm(1, i + peepholes[0] * cell)) * norm(0, j).tanh()
    next_cell = norm(4, raw)
    hidden = torch.sigmoid(norm(3, o + peepholes[2] * raw)) * next_cell.tanh()
    return hidden.to(cell.dtype), next_cell.to(cell.dtype)


def _fake(gates: Tensor, cell: Tensor, parameters: Tensor) -> tuple[Tensor, Tensor]:
    return cell.new_empty(cell.shape), cell.new_empty(cell.shape)


_OPERATOR = Operator(
    "conv_lstm_cell",
    differentiable=["gates", "cell", "parameters"],
    others=[],
    options=[],
    results=["hidden", "next_cell"],
    formula=_formula,
    fake=_fake,
)
