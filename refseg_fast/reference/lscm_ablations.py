"""What LSCM's section 4.3 puts in the place of Mutan and of dual-path fusion."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from refseg_fast.reference.lscm import channels_first, channels_last, normalize


class ConcatFusion(nn.Module):
    """M from a 1×1 convolution of [V; P; L], as a sum with one layer per part."""

    vision: nn.Linear
    sentence: nn.Linear
    length: float

    def forward(self, vision: Tensor, sentence: Tensor) -> Tensor:
        joined = self.vision(channels_last(vision)) + self.sentence(sentence)[:, None, None]
        return channels_first(normalize(joined.relu(), self.length))


class ConcatLevels(nn.Module):
    mix: nn.Conv2d

    def forward(self, levels: Sequence[Tensor]) -> Tensor:
        return torch.relu(self.mix(torch.cat(tuple(levels), 1)))


class GatedLevels(nn.Module):
    """After Ye et al. 2019."""

    gates: nn.ModuleList
    mix: Tensor

    def forward(self, levels: Sequence[Tensor]) -> Tensor:
        total = torch.zeros_like(levels[0])
        for own, (level, gates, weights) in enumerate(zip(levels, self.gates, self.mix, strict=True)):
            i, f, r = gates(level).chunk(3, 1)
            f, r = torch.sigmoid(f + 1), torch.sigmoid(r + 1)
            others = [other for index, other in enumerate(levels) if index != own]
            o = sum(weights[index] * other for index, other in enumerate(others))
            total = total + r * torch.tanh(f * o + (1 - f) * i) + (1 - r) * level
        return total
