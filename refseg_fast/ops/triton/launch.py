"""What every launch shares.

A kernel is compiled for a card, a dtype and its numbers of channels, which are constants so that loads
vectorise at widths such as 1000. No count of samples, words or pixels causes another compilation.
"""

import inspect
from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from refseg_fast.ops.triton import cards
from refseg_fast.ops.triton.plans import Plan, Plans, plans_for

Count: Any = tl.int32
"""Marks a kernel's argument that varies from call to call."""

OPTIONS = {"enable_fp_fusion": True}
"""For every launch. Triton 3.9 warns unless it is told to fuse multiplies with adds, and 3.10 will not."""

# Below this, a program's partial sums cost far more to write than its pixels do to read.
_FEWEST_PIXELS = 16


def kernel(function: Callable[..., None]) -> Any:
    """`triton.jit`, which does not specialise on the value of a `Count`."""
    parameters = inspect.signature(function).parameters.values()
    return triton.jit(function, do_not_specialize=[p.name for p in parameters if p.annotation is Count])


def launch(function: Any, programs: int, plan: Plan, *arguments: Any) -> None:
    """For a kernel whose last parameter is its plan. The grid has one axis, as the others end at 65,535."""
    function[(programs,)](*arguments, plan, num_warps=plan.warps, num_stages=plan.stages, **OPTIONS)


def processors(tensor: Tensor) -> int:
    return cards.card_of(tensor.device.index).processors


def plans_of(tensor: Tensor) -> Plans:
    allow_tf32 = tensor.dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
    return plans_for(cards.card_of(tensor.device.index), tensor.dtype, allow_tf32)


def ceil_div(total: int, part: int) -> int:
    return -(-total // part)


def count_parts(rows: int, programs: int, fewest_rows: int) -> int:
    """Into how many parts to cut `rows`, none of them empty, for at most `programs` programs."""
    return ceil_div(rows, max(ceil_div(rows, max(programs, 1)), fewest_rows))


def scan_programs(words: Tensor, pixels: int, plan: Plan) -> tuple[int, int]:
    """How many programs scan the pixels, and into how many parts they cut a sample's.

    About one a processor: more would add partial sums, and push each other's tiles out of L2 between their
    first and second reading.
    """
    groups = words.shape[0] * ceil_div(words.shape[1], plan.words)
    parts = count_parts(pixels, plan.per_processor * processors(words) // groups, _FEWEST_PIXELS)
    return groups * parts, parts


def new_floats(like: Tensor, *shape: int) -> Tensor:
    return like.new_empty(shape, dtype=torch.float32)
