"""Finds the compiled libraries, and says why when one cannot be used."""

import functools
import importlib
import importlib.util
from pathlib import Path
from types import ModuleType

from refseg_fast._sources import source_digest


class NativeUnavailable(ImportError):
    """A compiled library is missing, stale or does not load."""


@functools.cache
def bindings() -> ModuleType:
    """The pybind11 module: build information and DenseCRF."""
    try:
        module = importlib.import_module("_refseg_fast")
    except ModuleNotFoundError:
        raise NativeUnavailable(
            "the C++ code is not compiled: run `pip install .` in a clone, with a C++20 compiler"
        ) from None
    except ImportError as error:
        raise NativeUnavailable(f"the compiled library does not load ({error}): reinstall it") from error
    # Typed in a checkout, Python pairs the checkout's code with whichever libraries are installed.
    checkout = Path(__file__).parent.parent
    if (checkout / "csrc/common/problems.h").exists() and source_digest(
        checkout / "csrc"
    ) != module.source_digest:
        raise NativeUnavailable(
            f"{module.__file__} was built from other sources than this checkout's: run `pip install .` again"
        )
    return module


def load_kernels(backend: str) -> None:
    """Registers the operators of a native backend as `torch.ops.refseg_fast_<backend>`."""
    import torch

    build = bindings()
    if backend == "cuda" and build.cuda_absent:
        raise NativeUnavailable(build.cuda_absent)
    spec = importlib.util.find_spec(f"_refseg_fast_{backend}")
    if spec is None or spec.origin is None:
        raise NativeUnavailable(f"the {backend} library is missing: reinstall refseg_fast")
    try:
        torch.ops.load_library(spec.origin)
    except OSError as error:
        raise NativeUnavailable(f"the {backend} library does not load: {error.__cause__ or error}") from error
