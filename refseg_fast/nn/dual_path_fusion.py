from collections.abc import Sequence

import torch
from torch import Tensor, nn

from refseg_fast import ops
from refseg_fast.nn.layers import call, is_plain_conv, project
from refseg_fast.nn.layout import as_image, as_rows
from refseg_fast.ops.inputs import follow_autocast


class DualPathFusion(nn.Module):
    """LSCM's level fusion: one ConvLSTM from the deepest level to the shallowest and back.

    Args:
        channels: the width of every level, and of the result.

    Examples:
        >>> from refseg_fast.nn import DualPathFusion
        >>> DualPathFusion(32)([torch.randn(2, 32, 20, 20) for _ in range(4)]).shape
        torch.Size([2, 32, 20, 20])
    """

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
        """From levels of one shape `[B,C,H,W]`, shallowest first, to the last hidden state `[B,C,H,W]`."""
        size, rows = levels[0].shape[2:], follow_autocast(*(as_rows(level) for level in levels))
        # On a GPU, one product over both inputs spares the pass that would add two.
        splits = rows[0].is_cpu and is_plain_conv(self.gates, 1) and self.gates.bias is None
        if splits:
            input_weight, hidden_weight = (
                half.contiguous() for half in self.gates.weight.flatten(1).chunk(2, 1)
            )
            # A level is visited twice but projected once, and the first step has no state to project.
            projected = [project(level, input_weight) for level in rows]
        hidden = cell = rows[0].new_zeros(()).expand_as(rows[0])
        parameters = torch.cat([self.gains, self.biases, self.peepholes])
        for step, index in enumerate(self.path(len(levels))):
            if splits:
                gates = project(hidden, hidden_weight) + projected[index] if step else projected[index]
            else:
                gates = as_rows(call(self.gates, as_image(torch.cat([rows[index], hidden], 2), size)))
            hidden, cell = ops.conv_lstm_cell(gates, cell, parameters)
        return as_image(hidden, size)
