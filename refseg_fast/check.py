"""Says which backends run on this machine, and compares each with the float64 formula.

Every operator runs forward and backward on a small padded batch, in each dtype. The table gives the worst
error as a share of what rounding explains, so above 1 is a mismatch. Triton's first run is the slowest, as
it compiles its kernels.

The exit status is 1 if any backend gives a wrong result or fails, and otherwise 0. A backend that cannot
run here is not a failure.
"""

import argparse
import importlib.metadata
import platform
import sys
from collections.abc import Sequence

import torch

import refseg_fast
from refseg_fast.ops import BackendError
from refseg_fast.ops.backend import Backend
from refseg_fast.ops.cases import VARIANTS, error_share, make_case
from refseg_fast.ops.choice import BACKENDS, CPU

_WORD_MASK = [[True, True, True, False, False], [False, True, False, True, True]]
_NAME_WIDTH, _CELL_WIDTH = 24, 16


def print_versions() -> None:
    try:
        triton = importlib.metadata.version("triton")
    except importlib.metadata.PackageNotFoundError:
        triton = "not installed"
    print(f"refseg_fast {refseg_fast.__version__}, Python {platform.python_version()}, {platform.platform()}")
    print(f"torch {torch.__version__}, CUDA {torch.version.cuda or 'not built in'}, Triton {triton}")


def hardware(backend: Backend) -> str:
    if backend is CPU:
        return CPU.instruction_sets()[-1]
    if backend.device_type == "cpu":
        return "interpreted on the CPU"
    major, minor = torch.cuda.get_device_capability()
    return f"{torch.cuda.get_device_name()}, sm_{major}{minor}"


def compare(backend: Backend, variant: str, dtype: torch.dtype) -> tuple[str, str | None, bool]:
    """The table's cell, a note to go below the table, and whether all is well."""
    sizes = {"batch": 2, "words": 5, "rows": 150, "channels": 72}
    try:
        mask = torch.tensor(_WORD_MASK)
        case = make_case(variant, **sizes, word_mask=mask, dtype=dtype, device=backend.device_type)
        share = error_share(case, backend.name)
    except BackendError as error:
        return "refused", str(error), True
    except Exception as error:  # One broken kernel must not hide the state of the others.
        return "FAILED", f"{variant} in {dtype}: {type(error).__name__}: {error}", False
    return (f"{share:.2f}", None, True) if share <= 1 else (f"MISMATCH {share:.3g}", None, False)


def check_backend(backend: Backend) -> bool:
    """Prints a usable backend's table, and returns whether all is well."""
    print(f"\n{backend.name}: usable ({hardware(backend)})")
    _print_row("error / allowance", [str(dtype).removeprefix("torch.") for dtype in backend.dtypes])
    outcomes = []
    for variant in VARIANTS:
        row = [compare(backend, variant, dtype) for dtype in backend.dtypes]
        _print_row(variant, [cell for cell, _, _ in row])
        outcomes += row
    for _, note, _ in outcomes:
        if note:
            print(f"  {note}")
    return all(well for _, _, well in outcomes)


def _print_row(name: str, cells: Sequence[str]) -> None:
    print(f"  {name:<{_NAME_WIDTH}}" + "".join(f"{cell:>{_CELL_WIDTH}}" for cell in cells), flush=True)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m refseg_fast.check",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument(
        "--backend", nargs="+", choices=BACKENDS, default=list(BACKENDS), help="check only these backends"
    )
    backends = [BACKENDS[name] for name in parser.parse_args(arguments).backend]
    print_versions()
    wrong = []
    for backend in backends:
        if backend.unusable is not None:
            print(f"\n{backend.name}: not usable: {backend.unusable}")
        elif not check_backend(backend):
            wrong.append(backend.name)
    if wrong:
        print(f'\nWRONG: {", ".join(wrong)}. Until that is fixed, run under ops.use_backend("torch").')
    elif all(backend.unusable is not None for backend in backends):
        print("\nNothing was compared. Without kernels, the operators run as plain torch.")
    else:
        print("\nEvery usable backend matches the float64 formula.")
    return 1 if wrong else 0


if __name__ == "__main__":
    sys.exit(main())
