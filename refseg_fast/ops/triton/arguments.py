"""The kernels' argument types, and how tensors become them.

A type's annotation is all that the compiler is told about an argument, so no value causes a recompile.
"element" stands for the call's dtype. "aligned" promises a multiple of 16 bytes, which is what lets loads
vectorise at sizes such as 1000 that Triton's own rule, a multiple of 16 elements, would leave scalar.
"""

from typing import Annotated, Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

VECTOR_BYTES = 16


class _Single(tl.tensor):
    """The type of a lone argument. Triton refuses `Annotated` in a kernel's own signature."""

    __triton_builtin__ = True  # Lets a kernel's source name the class.
    __metadata__: tuple[str, ...]


class Count(_Single):
    __metadata__ = ("i32",)


class Number(_Single):
    __metadata__ = ("fp32",)


class Elements(_Single):
    __metadata__ = ("*element",)


class Floats(_Single):
    __metadata__ = ("*fp32",)


class AlignedFloats(_Single):
    __metadata__ = ("*fp32", "aligned")


class Rows(NamedTuple):
    """`[B,heads,rows,channels]`. Without channels it reads as zeros, and stands for an absent gradient."""

    data: Annotated[Any, "*element", "aligned"]
    batch_stride: Annotated[Any, "i64", "aligned"]
    head_stride: Annotated[Any, "i64", "aligned"]
    row_stride: Annotated[Any, "i64", "aligned"]
    channels: Annotated[Any, "i32", "aligned"]


class Mask(NamedTuple):
    """`[B,T]`, true for a real word. It says how many words there are even when no tensor is given."""

    data: Annotated[Any, "*u8"]
    batch_stride: Annotated[Any, "i64"]
    word_stride: Annotated[Any, "i64"]
    given: Annotated[Any, "i32"]
    words: Annotated[Any, "i32"]


class Tree(NamedTuple):
    """The parents, `[B,T]`, and the weight of a pair of words that they do not join."""

    data: Annotated[Any, "*i64"]
    batch_stride: Annotated[Any, "i64"]
    word_stride: Annotated[Any, "i64"]
    given: Annotated[Any, "i32"]
    alpha: Annotated[Any, "fp32"]


class Split(NamedTuple):
    """Each sample's `rows` go to `parts` programs, `length` each, which take them `step` at a time."""

    rows: Annotated[Any, "i32"]
    parts: Annotated[Any, "i32"]
    length: Annotated[Any, "i32"]
    step: Annotated[Any, "i32"]


def ceil_div(total: int, part: int) -> int:
    return -(-total // part)


def split_rows(rows: int, programs: int, tile_rows: int, fewest_rows: int) -> Split:
    """Shares rows among at most `programs` programs, in tiles of even height."""
    length = max(ceil_div(rows, max(programs, 1)), fewest_rows)
    return Split(rows, ceil_div(rows, length), length, ceil_div(length, ceil_div(length, tile_rows)))


def read_rows(tensor: Tensor) -> Rows:
    """Describes a tensor, or a copy padded with zeros if its rows are not whole, aligned vectors."""
    strides, channels = tensor.stride(), tensor.shape[-1]
    offsets = strides[0] | strides[-3] | strides[-2] | channels
    if strides[-1] == 1 and (offsets * tensor.itemsize | tensor.data_ptr()) % VECTOR_BYTES == 0:
        return Rows(tensor, strides[0], strides[1] if len(strides) == 4 else 0, strides[-2], channels)
    copy = new_rows(tensor, tensor.shape[:-1], channels)
    copy.data[..., :channels] = tensor
    if copy.channels > channels:
        copy.data[..., channels:] = 0
    return copy


def read_gradient(gradient: Tensor | None, like: Rows) -> Rows:
    return Rows(like.data, 0, 0, 0, 0) if gradient is None else read_rows(gradient)


def new_rows(like: Tensor, leading: tuple[int, ...], channels: int) -> Rows:
    """Room for a result, with its channels rounded up to whole vectors."""
    channels += -channels % (VECTOR_BYTES // like.itemsize)
    tensor = like.new_empty((*leading, channels))
    matrix = leading[-1] * channels
    if len(leading) == 3:
        return Rows(tensor, leading[1] * matrix, matrix, channels, channels)
    return Rows(tensor, matrix, 0, channels, channels)


def result_of(rows: Rows, channels: int) -> Tensor:
    """The tensor of `new_rows`, without the channels that it added."""
    if rows.channels == channels:
        return rows.data
    return rows.data[..., :channels].clone(memory_format=torch.contiguous_format)


def new_floats(like: Tensor, *shape: int) -> Tensor:
    return like.new_empty(shape, dtype=torch.float32)
