"""Referring segmentation on fused kernels.

Submodules load on first use, so that `refseg_fast.nn` and `refseg_fast.ops` bring in torch alone.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from refseg_fast.inference.segmenter import load as load
    from refseg_fast.scoring import open_dataset as open_dataset
    from refseg_fast.scoring import score as score

__version__ = "0.2.0"


def __getattr__(name: str) -> Any:
    if name == "load":
        return importlib.import_module("refseg_fast.inference.segmenter").load
    if name in ("open_dataset", "score"):
        return getattr(importlib.import_module("refseg_fast.scoring"), name)
    if name in ("crf", "nn", "ops", "scoring"):
        return importlib.import_module(f"refseg_fast.{name}")
    raise AttributeError(f"module 'refseg_fast' has no attribute {name!r}")
