"""Training: its configuration, its loop and its run folder. `train` loads on first use, as it is slow to."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from refseg_fast.training.run import train as train


def __getattr__(name: str) -> Any:
    if name == "train":
        return importlib.import_module("refseg_fast.training.run").train
    raise AttributeError(f"module 'refseg_fast.training' has no attribute {name!r}")
