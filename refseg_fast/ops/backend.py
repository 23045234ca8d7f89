"""What a backend is, and the ones that are compiled libraries."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from refseg_fast._native import NativeUnavailable, load_kernels
from refseg_fast._torch_private import constant_when_compiled, direct_call

# Below this many multiplications in a product, the CPU kernels win at any length of sentence.
_BFLOAT16_WORK = 8_000_000


@dataclass(slots=True)
class Sizes:
    """What a call's operator says of it, for the choice of a backend. Rows are pixels or queries."""

    batch: int
    words: int
    rows: int
    channels: int
    word_mask: Tensor | None = None
    normalizes: bool = False


def row_sizes(rows: Tensor, *_: Any, **__: Any) -> Sizes:
    """Of an operator that has no words, and whose first input is `[B,N,C]`."""
    batch, count, channels = rows.shape
    return Sizes(batch, 1, count, channels)


def computed_once(function: Callable[..., Any]) -> Callable[..., Any]:
    """Caches what is found out about the machine. `torch.compile` looks it up, and does not trace it."""
    cached = functools.cache(function)
    return constant_when_compiled(lambda *arguments: cached(*arguments))


class Backend:
    """A set of kernels. `torch.compile` traces `unusable` and `refusal`, so they must stay plain Python."""

    name: str
    device_type: str
    dtypes: tuple[torch.dtype, ...] = (torch.float32, torch.bfloat16, torch.float16)
    needs_trial = True
    """Whether its kernels must match the formula on this very hardware before they are the default."""
    unusable: str | None = None
    """Why the backend cannot run on this machine at all."""

    def refusal(self, sizes: Sizes, device: torch.device, dtype: torch.dtype) -> str | None:
        """Why the kernels cannot take a call whose kind of device and dtype they have."""
        return None

    def device(self) -> torch.device:
        on_gpu = self.device_type == "cuda"
        return torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu")

    def hardware(self) -> str:
        if self.device_type == "cpu":
            return "interpreted on the CPU"
        major, minor = torch.cuda.get_device_capability()
        return f"{torch.cuda.get_device_name()}, sm_{major}{minor}"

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
            self._kernels[name] = direct_call(getattr(self.library, name).default)
        return self._kernels[name]


class CpuBackend(NativeBackend):
    name = "cpu"
    device_type = "cpu"
    needs_trial = False

    def hardware(self) -> str:
        return f"instruction set {self.instruction_sets()[-1]}"

    def instruction_sets(self) -> list[str]:
        """Those that the processor and `ATEN_CPU_CAPABILITY` allow, narrowest first. The last is in use."""
        return self.library.instruction_sets().split()


def long_in_bfloat16(
    with_amx: int, with_dot_products: float = math.inf
) -> Callable[[Sizes, torch.dtype], bool]:
    """From how many words a CPU kernel loses to torch's bfloat16 products, by what the processor has."""

    def loses(sizes: Sizes, dtype: torch.dtype) -> bool:
        # Compiled, a choice by length would mean a recompile. A fused norm saves more than the products lose.
        if dtype != torch.bfloat16 or torch.compiler.is_compiling() or sizes.normalizes:
            return False
        if sizes.words < with_amx or sizes.batch * sizes.words * sizes.rows * sizes.channels < _BFLOAT16_WORK:
            return False
        has = torch.cpu.get_capabilities()
        least = with_amx if has.get("amx_bf16") else with_dot_products if has.get("avx512_bf16") else math.inf
        if sizes.words < least or torch.backends.cpu.get_cpu_capability() != "AVX512":
            return False
        return sizes.word_mask is None or int(sizes.word_mask.count_nonzero()) >= least * sizes.batch

    return loses


def in_float32(sizes: Sizes, dtype: torch.dtype) -> bool:
    """When a Triton kernel's products lose to the alternatives, for want of tensor cores."""
    return dtype == torch.float32
