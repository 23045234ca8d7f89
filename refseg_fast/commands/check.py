"""Says which backends run on this machine, and compares each of their kernels with the float64 formula.

Every operator runs forward and backward on a padded batch, in each dtype. The table gives the worst error as
a share of what rounding explains, so above 1 is a mismatch. On a GPU the verdicts are remembered, and decide
which backends may be the default. Triton's first run is the slowest, as it compiles every kernel.

The exit status is 1 if a kernel gives a wrong result or fails, or if a backend named by --backend cannot run.
"""

import argparse
import importlib.metadata
import platform
from collections.abc import Sequence
from typing import Any

import refseg_fast
from refseg_fast import cli
from refseg_fast.errors import InputError

_NAME_WIDTH, _CELL_WIDTH = 24, 16


def main(argv: Sequence[str] | None = None) -> int:
    parser = cli.Parser(
        prog=cli.program("check"), description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    add = parser.add_argument
    add("--backend", nargs="+", choices=("cpu", "cuda", "triton"), help="check only these backends")
    add("--operator", nargs="+", metavar="NAME", help="check only these operators")
    add("--dtype", nargs="+", choices=("float32", "bfloat16", "float16"), help="check only these dtypes")
    add("--tune", action="store_true", help="then time the backends on this GPU, and store the winners")
    arguments = parser.parse_args(argv)

    import torch

    from refseg_fast.ops.registry import BACKENDS, OPERATORS

    if unknown := set(arguments.operator or ()) - OPERATORS.keys():
        raise InputError(f"unknown operator {unknown.pop()!r}: choose from {', '.join(OPERATORS)}")
    if arguments.tune and not torch.cuda.is_available():
        raise InputError("--tune chooses among the GPU backends, and torch finds no GPU here: leave it out")
    operators = [OPERATORS[name] for name in arguments.operator or OPERATORS]
    dtypes = [getattr(torch, name) for name in arguments.dtype or ("float32", "bfloat16", "float16")]
    print(f"refseg_fast {refseg_fast.__version__}, Python {platform.python_version()}, {platform.platform()}")
    print(
        f"torch {torch.__version__}, CUDA {torch.version.cuda or 'not built in'}, Triton {_triton_version()}"
    )

    verdicts = {name: _check(BACKENDS[name], operators, dtypes) for name in arguments.backend or BACKENDS}
    if arguments.tune:
        _tune(operators, dtypes)
    if wrong := [name for name, passed in verdicts.items() if passed is False]:
        print(f"\nWRONG: {', '.join(wrong)}. REFSEG_FAST_BACKEND=torch runs without any kernel.")
        return 1
    if arguments.backend and (idle := [name for name, passed in verdicts.items() if passed is None]):
        print(f"\nNothing was compared for {', '.join(idle)}.")
        return 1
    if any(verdicts.values()):
        print("\nEvery usable backend matches the float64 formula.")
    else:
        print("\nNothing was compared. Without kernels, the operators run as plain torch.")
    return 0


def _triton_version() -> str:
    try:
        return importlib.metadata.version("triton")
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def _check(backend: Any, operators: Sequence[Any], dtypes: Sequence[Any]) -> bool | None:
    """Prints a backend's table. Returns whether all is well, or None if nothing could be compared."""
    from refseg_fast.ops.trials import compare

    if backend.unusable is not None:
        print(f"\n{backend.name}: not usable: {backend.unusable}")
        return None
    print(f"\n{backend.name}: usable ({backend.hardware()})")
    _print_row("error / allowance", [str(dtype).removeprefix("torch.") for dtype in dtypes])
    outcomes: list[Any] = []
    for operator in (operator for operator in operators if backend.name in operator.kernels):
        columns = [compare(operator.name, backend.name, backend.device(), dtype) for dtype in dtypes]
        for variant, row in zip(operator.cases, zip(*columns, strict=True), strict=True):
            _print_row(variant, [_cell(outcome) for outcome in row])
            outcomes += row
    for note in dict.fromkeys(outcome.note for outcome in outcomes if outcome.note):
        print(f"  {note}")
    compared = [outcome.passed for outcome in outcomes if not outcome.refused]
    return all(compared) if compared else None


def _cell(outcome: Any) -> str:
    if outcome.error is None:
        return "refused" if outcome.refused else "FAILED"
    return f"{outcome.error:.2f}" if outcome.passed else f"MISMATCH {outcome.error:.3g}"


def _tune(operators: Sequence[Any], dtypes: Sequence[Any]) -> None:
    from refseg_fast.ops.tuning import tune

    print("\nMicroseconds by graph replay, forward and backward. The first is now the default on this card.")
    for operator in operators:
        for dtype in dtypes:
            if len(seconds := tune(operator.name, dtype)) > 1:
                times = ", ".join(f"{name} {1e6 * value:.0f}" for name, value in seconds.items())
                print(f"  {operator.name}, {str(dtype).removeprefix('torch.')}: {times}", flush=True)


def _print_row(name: str, cells: Sequence[str]) -> None:
    print(f"  {name:<{_NAME_WIDTH}}" + "".join(f"{cell:>{_CELL_WIDTH}}" for cell in cells), flush=True)
