"""The Triton kernels as a backend. This file imports no Triton: the others are loaded on first use."""

import importlib
import importlib.util
import os
import shutil
import sysconfig
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from refseg_fast.ops.backend import Backend, machine_fact
from refseg_fast.ops.triton.cards import INTERPRETED, card_of
from refseg_fast.ops.triton.plans import MOST_ROWS, MOST_WORDS

_MODULES = {"query_attention": "word_attention", "propagate": "word_attention"}


class TritonBackend(Backend):
    name = "triton"
    device_type = "cpu" if INTERPRETED else "cuda"
    # The interpreter's bfloat16 products are wrong, without an error.
    dtypes = (torch.float32, torch.float16) if INTERPRETED else Backend.dtypes

    def __init__(self) -> None:
        self._kernels: dict[str, Callable[..., Any]] = {}

    @property
    def unusable(self) -> str | None:  # type: ignore[override]
        return _machine_refusal()

    def refusal(self, operator: str, inputs: Sequence[Any]) -> str | None:
        first, second = inputs[0], inputs[1]
        if (first if operator == "gather" else second).shape[-2] > MOST_WORDS:
            return f"it takes at most {MOST_WORDS} words"
        if first.shape[-2] > MOST_ROWS or first.shape[-1] > MOST_ROWS or second.shape[-2] > MOST_ROWS:
            return f"it takes at most {MOST_ROWS} pixels, queries or channels"
        return _card_refusal(second.device.index, second.dtype)

    def kernel(self, name: str) -> Callable[..., Any]:
        if name not in self._kernels:
            operator = name.removesuffix("_backward")
            module = importlib.import_module(f"{__name__}.{_MODULES.get(operator, operator)}")
            self._kernels[name] = getattr(module, name)
        return self._kernels[name]


@machine_fact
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


@machine_fact
def _card_refusal(index: int | None, dtype: torch.dtype) -> str | None:
    return card_of(index).refusal(dtype)
