"""Moves a mask's edges to the photo's, at the photo's own size.

In each small window, a line is fitted from the colours to the model's probabilities, as in the guided filter
of He et al. 2010. A pixel then gains or loses by what its own colour says. Where colours say nothing, the
logits stay as they are, so thin and small objects are not blurred away.
"""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

FITTING_SIDE = 112
"""The lines are fitted on the photo at this length."""
WINDOW = 13
NOISE = 1e-3
"""Colours that vary less than this say nothing."""
GAIN = 12.0
"""From a change in probability to one in the logit."""


class Edges:
    """One photo's colours."""

    def __init__(self, image: np.ndarray) -> None:
        self.planes = torch.from_numpy(image).permute(2, 0, 1)
        size = [max(1, round(length * FITTING_SIDE / max(image.shape[:2]))) for length in image.shape[:2]]
        self.colours = F.interpolate(self.planes[None], size, mode="bilinear", antialias=True)[0] / 255
        self.means = _window_mean(self.colours)
        products = _window_mean((self.colours[:, None] * self.colours).flatten(0, 1)).unflatten(0, (3, 3))
        covariance = (products - self.means[:, None] * self.means).permute(2, 3, 0, 1)
        self.inverse = torch.linalg.inv(covariance + NOISE * torch.eye(3)).permute(2, 3, 0, 1)

    def follow(self, logits: Tensor) -> Tensor:
        """From `[H,W]` to the same. No logit rises above the highest, so an empty mask stays empty."""
        device, logits, peak = logits.device, logits.cpu(), float(logits.max())
        small = F.interpolate(logits[None, None], self.colours.shape[1:], mode="bilinear")[0].sigmoid()
        covariance = _window_mean(self.colours * small) - self.means * _window_mean(small)
        slopes = GAIN * (self.inverse * covariance).sum(1)
        offset = _window_mean(-(slopes * self.means).sum(0, keepdim=True))[0]
        moved = _resized(offset, logits.shape).add_(logits)
        for slope, plane in zip(_window_mean(slopes) / 255, self.planes, strict=True):
            moved.addcmul_(_resized(slope, logits.shape), plane)
        return moved.clamp_(max=peak).to(device)


def _window_mean(planes: Tensor) -> Tensor:
    padded = F.pad(planes, (WINDOW // 2,) * 4, mode="replicate")
    return padded.unfold(1, WINDOW, 1).mean(3).unfold(2, WINDOW, 1).mean(3)


def _resized(plane: Tensor, size: torch.Size) -> Tensor:
    return F.interpolate(plane[None, None], size, mode="bilinear")[0, 0]
