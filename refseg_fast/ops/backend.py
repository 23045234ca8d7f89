"""What a kernel backend is, and the ones that are compiled libraries."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from refseg_fast._native import NativeUnavailable, load_kernels

CORE_OPERATORS = frozenset({"query_attention", "gather", "propagate", "distribute"})

# From this many real words per sentence, and multiplications per product, torch wins in bfloat16 on a CPU.
_BFLOAT16_WORDS = {"query_attention": 26, "propagate": 40, "gather": 56, "distribute": 8, "word_linear": 32}
_BFLOAT16_WORK = 8_000_000


def machine_fact(function: Callable[..., str | None]) -> Callable[..., str | None]:
    """Caches a fact about the machine, which `torch.compile` then looks up rather than traces."""
    cached = functools.cache(function)

    def look_up(*arguments: Any) -> str | None:
        return cached(*arguments)

    # What torch.compiler.assume_constant_result does, without its import of the whole compiler.
    look_up._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return look_up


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

    def is_slower_than_torch(self, operator: str, inputs: Sequence[Any]) -> bool:
        """The kernels compute in float32, so on many words they lose to the processor's bfloat16 products."""
        # Compiled, a choice by length would mean a recompile.
        if inputs[1].dtype != torch.bfloat16 or torch.compiler.is_compiling():
            return False
        if operator not in _BFLOAT16_WORDS or not torch.cpu._is_avx512_bf16_supported():
            return False
        if operator == "distribute" and any(option is True for option in inputs):
            return False  # Normalised, it saves more in passes than it loses.
        words, rows = inputs[:2] if operator in ("gather", "word_linear") else (inputs[1], inputs[0])
        row_count = rows.shape[-1 if operator == "distribute" else -2]
        if words.shape[-2] < _BFLOAT16_WORDS[operator] or words.numel() * row_count < _BFLOAT16_WORK:
            return False
        masks = [t for t in inputs if isinstance(t, torch.Tensor) and t.dtype == torch.bool]
        return (
            not masks or int(masks[0].sum()) * words.shape[-2] >= _BFLOAT16_WORDS[operator] * masks[0].numel()
        )

    def instruction_sets(self) -> list[str]:
        """Those that this processor runs, narrowest first. The kernels use the last."""
        return self.library.instruction_sets().split()
