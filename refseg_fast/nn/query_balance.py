from typing import Any

import torch
from torch import Tensor, nn

from refseg_fast.nn.layers import call


class QueryBalance(nn.Module):
    """VLT's query balance: scales each response by a confidence that it fits its query."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.confidence = nn.Sequential(
            nn.Linear(2 * channels, channels), nn.ReLU(), nn.Linear(channels, 1), nn.Sigmoid()
        )

    def forward(self, queries: Tensor, responses: Tensor, *, return_confidence: bool = False) -> Any:
        """The scaled responses `[B,Q,C]`; with `return_confidence`, also the confidences `[B,Q]`."""
        confidence = call(self.confidence, torch.cat([queries, responses], -1))
        balanced = responses * confidence
        return (balanced, confidence[..., 0]) if return_confidence else balanced
