"""The papers' text encoders: from tokens `[E,T]` to words `[E,T,C]` and sentences `[E,C]`."""

from collections.abc import Callable
from typing import Any, Self

import torch
import torch.nn.functional as F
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
        return both_directions(self, self.embedding, tokens, word_mask)


def both_directions(
    grus: Any, embed: Callable[[Tensor], Tensor], tokens: Tensor, word_mask: Tensor
) -> tuple[Tensor, Tensor]:
    sentences = torch.arange(tokens.shape[0], device=tokens.device)
    last = word_mask.sum(1) - 1
    # Reverses the real words and leaves the padding behind them. It is its own inverse.
    backwards = (last[:, None] - torch.arange(tokens.shape[1], device=tokens.device)) % tokens.shape[1]
    with _full_precision(tokens):
        vectors = embed(tokens)
        rightward, _ = grus.rightward(vectors)
        leftward, _ = grus.leftward(vectors[sentences[:, None], backwards])
    return rightward + leftward[sentences[:, None], backwards], (rightward + leftward)[sentences, last]


class LSTMEncoder(nn.Module):
    """LSCM sections 3.1 and 3.2: Q, and L by max pooling."""

    embedding: nn.Embedding
    lstm: nn.LSTM

    def forward(self, tokens: Tensor, word_mask: Tensor) -> tuple[Tensor, Tensor]:
        with _full_precision(tokens):
            words, _ = self.lstm(self.embedding(tokens))
        return words, torch.where(word_mask[:, :, None], words, -torch.inf).amax(1)


class PretrainedTextEncoder(nn.Module):
    """Not in the papers: a pretrained model on one sentence at a time, then a layer to the model's width."""

    network: Any
    pieces: nn.Linear
    is_recurrent: bool
    words: nn.Linear
    sentence: nn.Linear
    frozen: bool
    opening: list[int]
    closing: list[int]
    """The special tokens after a sentence, and then enough padding for a model that needs it."""
    closing_tokens: int
    length: int
    sees_padding: bool
    has_own_pooling: bool

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        if self.frozen:
            self.network.eval()
        return self

    def forward(self, tokens: Tensor, word_mask: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Its third result is the pretrained model's own vector of each sentence."""
        states, vectors = self.states(tokens, word_mask)
        words = self.words(F.layer_norm(states, states.shape[-1:]))
        sentences = self.sentence(F.layer_norm(vectors, vectors.shape[-1:]))
        if self.is_recurrent:
            added = both_directions(self, self.embed, tokens, word_mask)
            words, sentences = words + added[0], sentences + added[1]
        return words, sentences, vectors

    def states(self, tokens: Tensor, word_mask: Tensor) -> tuple[Tensor, Tensor]:
        words, sentences = [], []
        for row, real in zip(tokens, word_mask, strict=True):
            pieces, start = (row[real] - 1).tolist(), len(self.opening)
            length = self.length if self.sees_padding else start + len(pieces) + self.closing_tokens
            result = self.network(tokens.new_tensor([[*self.opening, *pieces, *self.closing][:length]]))
            states = result.last_hidden_state[0]
            words.append(F.pad(states[start : start + len(pieces)], (0, 0, 0, len(row) - len(pieces))))
            sentences.append(result.pooler_output[0] if self.has_own_pooling else states.mean(0))
        return torch.stack(words), torch.stack(sentences)

    def embed(self, tokens: Tensor) -> Tensor:
        vectors = self.network.get_input_embeddings()((tokens - 1).clamp(min=0))
        return self.pieces(F.layer_norm(vectors, vectors.shape[-1:]))
