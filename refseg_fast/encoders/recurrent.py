"""The papers' text encoders: word vectors, and a recurrent network over them."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from refseg_fast._torch_private import is_exporting
from refseg_fast.encoders.text_features import TextConfig, TextFeatures
from refseg_fast.ops.formulas import without_autocast
from refseg_fast.text.vocabulary import PADDING, UNKNOWN


class WordVectorEncoder(nn.Module):
    def __init__(self, config: TextConfig, vocabulary_size: int) -> None:
        super().__init__()
        self.max_words = config.max_words
        self.embedding = nn.Embedding(vocabulary_size, config.dimensions, padding_idx=PADDING)
        self.embedding.weight.requires_grad_(not config.frozen)
        # Training never meets an unknown word, so its vector must say nothing.
        nn.init.zeros_(self.embedding.weight[UNKNOWN])

    def forward(self, tokens: Tensor) -> TextFeatures:
        return recur(lambda ids: self.encode(self.embedding(ids), ids != PADDING), tokens, self.max_words)

    def encode(self, vectors: Tensor, word_mask: Tensor) -> tuple[Tensor, Tensor]:
        raise NotImplementedError


def recur(encode: Callable[[Tensor], tuple[Tensor, Tensor]], tokens: Tensor, max_words: int) -> TextFeatures:
    """Runs a recurrent `encode` of the tokens, in float32."""
    length, padded = tokens.shape[1], tokens
    if is_exporting():  # torch exports a recurrent layer for one length alone.
        padded = F.pad(tokens, (0, max_words - length), value=PADDING)
    with without_autocast(tokens):
        words, sentence = encode(padded)
    return TextFeatures(
        words if padded is tokens else words.narrow(1, 0, length), sentence, tokens != PADDING
    )


class GRUEncoder(WordVectorEncoder):
    """VLT's: a bidirectional GRU with its directions added, and its final state."""

    def __init__(self, config: TextConfig, vocabulary_size: int, channels: int) -> None:
        super().__init__(config, vocabulary_size)
        self.rightward = nn.GRU(config.dimensions, channels, batch_first=True)
        self.leftward = nn.GRU(config.dimensions, channels, batch_first=True)

    def encode(self, vectors: Tensor, word_mask: Tensor) -> tuple[Tensor, Tensor]:
        return both_ways(self.rightward, self.leftward, vectors, word_mask)


def both_ways(
    first: nn.Module, second: nn.Module, vectors: Tensor, word_mask: Tensor
) -> tuple[Tensor, Tensor]:
    """The sum of one GRU's states from the left and another's from the right, and of their final states."""
    # Each sentence is mirrored in place. Packing would need the lengths on the host.
    positions = torch.arange(word_mask.shape[1], device=word_mask.device)
    mirror = (word_mask.sum(1, keepdim=True) - 1 - positions).clamp_min(0)[:, :, None]
    rightward = first(vectors)[0]
    leftward = _rows_at(second(_rows_at(vectors, mirror))[0], mirror)
    return rightward + leftward, _rows_at(rightward, mirror[:, :1])[:, 0] + leftward[:, 0]


def _rows_at(rows: Tensor, positions: Tensor) -> Tensor:
    # Not take_along_dim, which fixes the batch size in an export.
    return rows.gather(1, positions.expand(-1, -1, rows.shape[2]))


class LSTMEncoder(WordVectorEncoder):
    """LSCM's: an LSTM's outputs and their maximum over the real words."""

    def __init__(self, config: TextConfig, vocabulary_size: int, channels: int) -> None:
        super().__init__(config, vocabulary_size)
        self.lstm = nn.LSTM(config.dimensions, channels, batch_first=True)

    def encode(self, vectors: Tensor, word_mask: Tensor) -> tuple[Tensor, Tensor]:
        outputs = self.lstm(vectors)[0]
        # No output is below -1.
        return outputs, outputs.masked_fill(~word_mask[:, :, None], -1).amax(1)
