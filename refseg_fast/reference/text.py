"""The papers' text encoders: from tokens `[E,T]` to words `[E,T,C]` and sentences `[E,C]`."""

import torch
from torch import Tensor, nn


def _full_precision(tokens: Tensor) -> torch.autocast:
    # Rounding builds up along a recurrence. The meta device has no autocast to turn off.
    return torch.autocast("cpu" if tokens.is_meta else tokens.device.type, enabled=False)


class GRUEncoder(nn.Module):
    """VLT section 3.3: F_t and the final state, each the sum of a GRU's two directions."""

    embedding: nn.Embedding
    rightward: nn.GRU
    leftward: nn.GRU

    def forward(self, tokens: Tensor, word_mask: Tensor) -> tuple[Tensor, Tensor]:
        sentences = torch.arange(tokens.shape[0], device=tokens.device)
        last = word_mask.sum(1) - 1
        # Reverses the real words and leaves the padding behind them. It is its own inverse.
        backwards = (last[:, None] - torch.arange(tokens.shape[1], device=tokens.device)) % tokens.shape[1]
        with _full_precision(tokens):
            vectors = self.embedding(tokens)
            rightward, _ = self.rightward(vectors)
            leftward, _ = self.leftward(vectors[sentences[:, None], backwards])
        return rightward + leftward[sentences[:, None], backwards], (rightward + leftward)[sentences, last]


class LSTMEncoder(nn.Module):
    """LSCM sections 3.1 and 3.2: Q, and L by max pooling."""

    embedding: nn.Embedding
    lstm: nn.LSTM

    def forward(self, tokens: Tensor, word_mask: Tensor) -> tuple[Tensor, Tensor]:
        with _full_precision(tokens):
            words, _ = self.lstm(self.embedding(tokens))
        return words, torch.where(word_mask[:, :, None], words, -torch.inf).amax(1)
