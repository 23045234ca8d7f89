"""The alternatives to dual-path fusion in LSCM's ablations. Each maps a list of `[B,C,H,W]` to one."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from refseg_fast.nn.layers import call


class ConcatLevels(nn.Module):
    def __init__(self, channels: int, levels: int) -> None:
        super().__init__()
        self.mix = nn.Conv2d(levels * channels, channels, 1)

    def forward(self, levels: Sequence[Tensor]) -> Tensor:
        return call(self.mix, torch.cat(list(levels), 1)).relu()


class GatedLevels(nn.Module):
    """After Ye et al. 2019: each level gates in a learned mix of the others."""

    def __init__(self, channels: int, levels: int) -> None:
        super().__init__()
        self.gates = nn.ModuleList(nn.Conv2d(channels, 3 * channels, 1) for _ in range(levels))
        self.mix = nn.Parameter(torch.full((levels, levels - 1), 1 / (levels - 1)))

    def forward(self, levels: Sequence[Tensor]) -> Tensor:
        outputs = []
        for index, level in enumerate(levels):
            own, forget, reset = call(self.gates[index], level).chunk(3, 1)
            forget, reset = torch.sigmoid(forget + 1), torch.sigmoid(reset + 1)
            others = [*levels[:index], *levels[index + 1 :]]
            mixed = sum(weight * other for weight, other in zip(self.mix[index], others, strict=True))
            outputs.append(reset * torch.tanh(forget * mixed + (1 - forget) * own) + (1 - reset) * level)
        return sum(outputs[1:], outputs[0])
