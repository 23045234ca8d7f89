from typing import Any

import torch
from torch import Tensor, nn

from refseg_fast.nn.layers import call


class QueryBalance(nn.Module):
    """VLT's query balance: scales each response by a confidence that it fits its query.

    Args:
        channels: the width of the queries and the responses.

    Examples:
        >>> from refseg_fast.nn import QueryBalance
        >>> QueryBalance(64)(torch.randn(2, 16, 64), torch.randn(2, 16, 64)).shape
        torch.Size([2, 16, 64])
    """

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.confidence = nn.Sequential(
            nn.Linear(2 * channels, channels), nn.ReLU(), nn.Linear(channels, 1), nn.Sigmoid()
        )

    def forward(self, queries: Tensor, responses: Tensor, *, return_confidence: bool = False) -> Any:
        """Weighs the responses.

        Args:
            queries: `[B,Q,C]`.
            responses: `[B,Q,C]`, what the transformer's decoder made of the queries.
            return_confidence: also returns the confidences `[B,Q]`, from 0 to 1.

        Returns:
            The scaled responses, `[B,Q,C]`.
        """
        confidence = call(self.confidence, torch.cat([queries, responses], -1))
        balanced = responses * confidence
        return (balanced, confidence[..., 0]) if return_confidence else balanced
