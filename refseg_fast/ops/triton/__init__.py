"""The Triton kernels as a backend. This file imports no Triton: the others are loaded on first use."""

import importlib
import importlib.util
import os
import shutil
import sysconfig
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from refseg_fast.ops.backend import Backend, Sizes, computed_once
from refseg_fast.ops.triton.cards import INTERPRETED, card_of
from refseg_fast.ops.triton.plans import MOST_ROWS, MOST_WORDS

_MODULES = {"query_attention": "word_attention", "propagate": "word_attention"}


class TritonBackend(Backend):
    name = "triton"
    device_type = "cpu" if INTERPRETED else "cuda"
    # The interpreter's bfloat16 is wrong, without an error. The tests mend it, and then add that dtype.
    dtypes = (torch.float32, torch.float16) if INTERPRETED else Backend.dtypes

    def __init__(self) -> None:
        self._kernels: dict[str, Callable[..., Any]] = {}

    @property
    def unusable(self) -> str | None:  # type: ignore[override]
        return _machine_refusal()

    def refusal(self, sizes: Sizes, device: torch.device, dtype: torch.dtype) -> str | None:
        if sizes.words > MOST_WORDS:
            return f"it takes at most {MOST_WORDS} words"
        if sizes.batch * sizes.rows > MOST_ROWS or sizes.channels > MOST_ROWS:
            return f"it takes at most {MOST_ROWS} pixels, queries or channels"
        return _card_refusal(device.index, dtype)

    def kernel(self, name: str) -> Callable[..., Any]:
        if name not in self._kernels:
            operator = name.removesuffix("_backward")
            module = importlib.import_module(f"{__name__}.{_MODULES.get(operator, operator)}")
            self._kernels[name] = _on_its_device(getattr(module, name))
        return self._kernels[name]


def _on_its_device(launches: Callable[..., Any]) -> Callable[..., Any]:
    """Triton launches on the current device, and the kernels take contiguous tensors."""

    def run(*arguments: Any) -> Any:
        given = [a.contiguous() if isinstance(a, torch.Tensor) else a for a in arguments]
        with torch.cuda.device(next(a for a in given if a is not None).get_device()):
            return launches(*given)

    return run


@computed_once
def _machine_refusal() -> str | None:
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed"
    if INTERPRETED:
        return None
    if torch.version.cuda is None:
        return "this torch was built without CUDA"
    if torch.cuda.device_count() == 0:
        return "no CUDA device is visible"
    if not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        return "Triton needs a C compiler for its launcher: install gcc or clang, or set CC"
    if not Path(sysconfig.get_path("include", "posix_prefix"), "Python.h").exists():
        return "Triton needs Python's headers for its launcher: install python3-dev"
    return None


@computed_once
def _card_refusal(index: int | None, dtype: torch.dtype) -> str | None:
    return card_of(index).refusal(dtype)
