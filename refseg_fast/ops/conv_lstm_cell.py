"""The pointwise part of LSCM's ConvLSTM."""

import torch
import torch.nn.functional as F
from torch import Tensor

from refseg_fast._torch_private import is_exporting
from refseg_fast.ops.backend import Sizes
from refseg_fast.ops.cases import Draw, Inputs, Shape
from refseg_fast.ops.choice import Kernel
from refseg_fast.ops.formulas import widened
from refseg_fast.ops.inputs import check_alike, follow_autocast, shape_error
from refseg_fast.ops.operator import Operator

NORM_EPSILON = 1e-5


def conv_lstm_cell(
    gates: Tensor, cell: Tensor, gains: Tensor, biases: Tensor | None = None, peepholes: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """One step of an LSTM with peepholes, whose five layer norms each span a whole sample.

    Args:
        gates: `[B,N,4·C]`: the candidate j, then the input, forget and output gates, before their norms.
        cell: `[B,N,C]`.
        gains: `[5,C]`, for the norms of the four gates and of the new cell. Or `[13,C]`, with the
            biases and the peepholes below them, which spares each step from joining the three.
        biases: `[5,C]`, likewise.
        peepholes: `[3,C]`, for the input, forget and output gates.

    Returns:
        The hidden state and the new cell, each `[B,N,C]`.

    Examples:
        >>> gates, cell = torch.randn(2, 100, 4 * 32), torch.zeros(2, 100, 32)
        >>> parameters = torch.ones(5, 32), torch.zeros(5, 32), torch.zeros(3, 32)
        >>> hidden, cell = ops.conv_lstm_cell(gates, cell, *parameters)
        >>> hidden.shape
        torch.Size([2, 100, 32])
    """
    gates, cell = follow_autocast(gates, cell)
    given = [rows for rows in (gains, biases, peepholes) if rows is not None]
    channels, heights = cell.shape[-1], (13,) if len(given) == 1 else (5, 5, 3)
    fits = cell.dim() == 3 and gates.shape == (*cell.shape[:2], 4 * channels)
    if not fits or [rows.shape for rows in given] != [(height, channels) for height in heights]:
        expected = "gates [B,N,4·C], cell [B,N,C], gains and biases [5,C] and peepholes [3,C]"
        raise shape_error("conv_lstm_cell", expected, gates, cell, *given)
    check_alike("conv_lstm_cell", gates, cell)
    parameters = gains if len(given) == 1 else torch.cat(given)
    return _OPERATOR(gates, cell, parameters[None].to(torch.promote_types(cell.dtype, torch.float32)))[:2]


def _formula(gates: Tensor, cell: Tensor, parameters: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    gains, biases, peepholes = parameters[0].split([5, 5, 3])
    statistics = {}

    def norm(index: int, values: Tensor) -> Tensor:
        # Not layer_norm, which on a GPU gives a whole sample to one block.
        variance, mean = torch.var_mean(values, (1, 2), correction=0, keepdim=True)
        inverse_deviation = (variance + NORM_EPSILON).rsqrt()
        statistics[index] = torch.cat([mean, inverse_deviation], 2)
        if is_exporting():  # Engines have one kernel for this.
            return F.layer_norm(values, values.shape[1:], eps=NORM_EPSILON) * gains[index] + biases[index]
        return torch.addcmul(biases[index], values - mean, gains[index] * inverse_deviation)

    j, i, f, o = widened(gates).unflatten(2, (4, cell.shape[2])).unbind(2)
    kept = torch.sigmoid(norm(2, f + peepholes[1] * cell) + 1) * cell
    raw = kept + torch.sigmoid(norm(1, i + peepholes[0] * cell)) * norm(0, j).tanh()
    next_cell = norm(4, raw)
    hidden = torch.sigmoid(norm(3, o + peepholes[2] * raw)) * next_cell.tanh()
    return hidden.to(cell.dtype), next_cell.to(cell.dtype), torch.cat([statistics[n] for n in range(5)], 1)


def _fake(gates: Tensor, cell: Tensor, parameters: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return cell.new_empty(cell.shape), cell.new_empty(cell.shape), parameters.new_empty(cell.shape[0], 5, 2)


def _case(draw: Draw) -> Inputs:
    states = [draw.normal(draw.batch, draw.rows, count * draw.channels) + 0.5 for count in (4, 1)]
    return [*states, *draw.weights(13, draw.channels).split([5, 5, 3])], {}


_OPERATOR = Operator(
    "conv_lstm_cell",
    differentiable=["gates", "cell", "parameters"],
    results=["hidden", "next_cell", "statistics"],
    kept_results=["statistics"],
    formula=_formula,
    fake=_fake,
    sizes=lambda gates, cell, *_: Sizes(cell.shape[0], 1, cell.shape[1], cell.shape[2]),
    cases={"conv_lstm_cell": _case},
    kernels={"cpu": Kernel(), "triton": Kernel(most_channels=4096)},
    trial_shape=Shape(batch=6, words=1, rows=500, channels=260),
    typical_shape=Shape(batch=8, words=1, rows=1600, channels=500),
)
