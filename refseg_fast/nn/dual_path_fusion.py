from collections.abc import Sequence

import torch
from torch import Tensor, nn

from refseg_fast import ops
from refseg_fast.nn.layout import as_image, as_rows, project


class DualPathFusion(nn.Module):
    """LSCM's level fusion: one ConvLSTM from the deepest level to the shallowest and back."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.gates = nn.Conv2d(2 * channels, 4 * channels, 1, bias=False)
        self.gains = nn.Parameter(torch.ones(5, channels))
        self.biases = nn.Parameter(torch.zeros(5, channels))
        self.peepholes = nn.Parameter(torch.zeros(3, channels))

    @staticmethod
    def path(level_count: int) -> list[int]:
        return [*range(level_count - 1, 0, -1), *range(level_count)]

    def forward(self, levels: Sequence[Tensor]) -> Tensor:
        """The last hidden state. `levels` are `[B,C,H,W]` each, shallowest first."""
        input_weight, hidden_weight = (half.contiguous() for half in self.gates.weight.flatten(1).chunk(2, 1))
        # A level is visited twice but projected once, and the first step has no state to project.
        inputs = [project(as_rows(level), input_weight) for level in levels]
        first, *later = self.path(len(levels))
        cell = inputs[first].new_zeros(()).expand_as(as_rows(levels[0]))
        hidden, cell = ops.conv_lstm_cell(inputs[first], cell, self.gains, self.biases, self.peepholes)
        for index in later:
            gates = project(hidden, hidden_weight) + inputs[index]
            hidden, cell = ops.conv_lstm_cell(gates, cell, self.gains, self.biases, self.peepholes)
        return as_image(hidden, levels[0].shape[2:])
