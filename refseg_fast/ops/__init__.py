"""Fused, differentiable operators.

B is the batch, T words, N pixels, Q queries, C and D channels. For every operator:

- `word_mask` is `[B,T]`, True or 1 for a real word: the opposite of torch's `key_padding_mask`. What a
  padded slot holds, NaN included, affects nothing, and its outputs and gradients are zero.
- `scale=None` means 1/√C.
- Inputs may have any strides. Half precision is accumulated in float32, and autocast is followed.
"""

from refseg_fast.ops.attend import attend
from refseg_fast.ops.batch_norm import batch_norm
from refseg_fast.ops.choice import backend_for
from refseg_fast.ops.conv_lstm_cell import conv_lstm_cell
from refseg_fast.ops.convolve import convolve, frozen_convolve
from refseg_fast.ops.distribute import distribute
from refseg_fast.ops.frozen_norm import frozen_norm
from refseg_fast.ops.gather import gather
from refseg_fast.ops.mutan import mutan
from refseg_fast.ops.propagate import propagate, tree_adjacency
from refseg_fast.ops.query_attention import query_attention
from refseg_fast.ops.registry import BackendError, use_backend
from refseg_fast.ops.sum_taps import sum_taps
from refseg_fast.ops.unit_length import unit_length
from refseg_fast.ops.word_linear import word_linear

__all__ = [
    "BackendError",
    "attend",
    "backend_for",
    "batch_norm",
    "conv_lstm_cell",
    "convolve",
    "distribute",
    "frozen_convolve",
    "frozen_norm",
    "gather",
    "mutan",
    "propagate",
    "query_attention",
    "sum_taps",
    "tree_adjacency",
    "unit_length",
    "use_backend",
    "word_linear",
]
