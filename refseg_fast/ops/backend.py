"""What a kernel backend is, and the ones that are compiled libraries."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from refseg_fast._native import NativeUnavailable, load_kernels

CORE_OPERATORS = frozenset({"query_attention", "gather", "propagate", "distribute"})


class Backend:
    """A set of kernels. `torch.compile` traces everything but `kernel`, so that must stay plain Python."""

    name: str
    device_type: str
    operators: frozenset[str] = CORE_OPERATORS
    dtypes: tuple[torch.dtype, ...] = (torch.float32, torch.bfloat16, torch.float16)
    unusable: str | None = None
    """Why the backend cannot run on this machine at all."""

    def refusal(self, operator: str, inputs: Sequence[Any]) -> str | None:
        """Why the kernel cannot take these inputs, whose device and dtype are already known to fit."""
        return None

    def kernel(self, name: str) -> Callable[..., Any]:
        """The function for an operator, or for `<operator>_backward`. See `Operator` for its arguments."""
        raise NotImplementedError


class NativeBackend(Backend):
    """Kernels that a compiled library registers as `torch.ops.refseg_fast_<name>`."""

    def __init__(self) -> None:
        self._kernels: dict[str, Callable[..., Any]] = {}
        try:
            load_kernels(self.name)
        except NativeUnavailable as error:
            self.unusable = str(error)

    @property
    def library(self) -> Any:
        return getattr(torch.ops, f"refseg_fast_{self.name}")

    def kernel(self, name: str) -> Callable[..., Any]:
        if name not in self._kernels:
            self._kernels[name] = getattr(self.library, name).default
        return self._kernels[name]


class CpuBackend(NativeBackend):
    name = "cpu"
    device_type = "cpu"
    operators = CORE_OPERATORS | {"attend", "mutan", "conv_lstm_cell", "sum_taps", "word_linear"}

    def instruction_sets(self) -> list[str]:
        """Those that this processor runs, narrowest first. The kernels use the last."""
        return self.library.instruction_sets().split()
