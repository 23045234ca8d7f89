"""Division of a row by max(its L2 norm, the smallest norm), forward and backward."""

import triton
import triton.language as tl

from refseg_fast.ops import formulas

_SMALLEST_NORM = tl.constexpr(formulas.SMALLEST_NORM)


@triton.jit
def inverse_norm(squares: tl.tensor) -> tl.tensor:
    return 1 / tl.maximum(tl.sqrt_rn(squares), _SMALLEST_NORM, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def radial_share(squares: tl.tensor, along: tl.tensor) -> tl.tensor:
    """x·g / ‖x‖², from ‖x‖² and x·g. A row x whose result has the gradient g has (g - this · x) / ‖x‖."""
    inverse = inverse_norm(squares)
    # Below the smallest norm, the divisor is a constant.
    return tl.where(tl.sqrt_rn(squares) >= _SMALLEST_NORM, along * inverse * inverse, 0.0)
