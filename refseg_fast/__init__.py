"""Referring segmentation on fused kernels.

Submodules load on first use, so that `refseg_fast.nn` and `refseg_fast.ops` bring in torch alone.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from refseg_fast.inference.segmenter import load as load

__version__ = "0.1.0"


def __getattr__(name: str) -> Any:
    if name == "load":
        return importlib.import_module("refseg_fast.inference.segmenter").load
    if name in ("crf", "nn", "ops"):
        return importlib.import_module(f"refseg_fast.{name}")
    raise AttributeError(f"module 'refseg_fast' has no attribute {name!r}")
