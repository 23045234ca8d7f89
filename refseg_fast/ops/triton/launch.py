"""Compiles kernels and launches them.

Triton's usual launch works out a specialisation from every argument on every call. Here a kernel has one
signature, from its annotations, so a launch is a dictionary look-up and the compiled kernel's own launcher.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
import triton
from torch import Tensor
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, CompiledKernel

from refseg_fast.ops.triton.arguments import VECTOR_BYTES, Mask, Split, Tree, ceil_div, split_rows
from refseg_fast.ops.triton.cards import INTERPRETED, card_of
from refseg_fast.ops.triton.plans import Plan, plans_for

_ELEMENTS = {torch.float32: "fp32", torch.bfloat16: "bf16", torch.float16: "fp16"}
# Below this, a program's partial sums cost far more to write than its pixels do to read.
_FEWEST_PIXELS = 16


class Kernel:
    """A Triton function whose last parameter is its plan, and which of the `Plans` that is."""

    def __init__(self, function: Callable[..., None], plan_name: str) -> None:
        self.name, self.plan_name = function.__name__, plan_name
        self.parameters = list(inspect.signature(function).parameters.values())
        self.function = triton.jit(function)

    def compile(self, capability: int, dtype: torch.dtype, plan: Plan) -> CompiledKernel:
        """Needs no GPU."""
        promises = {}

        def type_of(annotation: Any, path: tuple[int, ...]) -> Any:
            if hasattr(annotation, "_fields"):
                fields = enumerate(annotation.__annotations__.values())
                return annotation(*(type_of(field, (*path, index)) for index, field in fields))
            name, *aligned = annotation.__metadata__
            if aligned:
                # Pointers count in bytes, integers in elements.
                multiple = VECTOR_BYTES if name.startswith("*") else VECTOR_BYTES // dtype.itemsize
                promises[path] = [["tt.divisibility", multiple]]
            return name.replace("element", _ELEMENTS[dtype])

        *variables, constant = self.parameters
        signature = {p.name: type_of(p.annotation, (index,)) for index, p in enumerate(variables)}
        signature[constant.name] = "constexpr"
        source = ASTSource(self.function, signature, {constant.name: plan}, promises)
        options = {"num_warps": plan.warps, "num_stages": plan.stages}
        return triton.compile(source, GPUTarget("cuda", capability, 32), options)


def kernel(plan_name: str) -> Callable[[Callable[..., None]], Kernel]:
    return functools.partial(Kernel, plan_name=plan_name)


class Launcher:
    """Runs kernels on one device at one precision."""

    def __init__(self, device: torch.device, dtype: torch.dtype, allow_tf32: bool) -> None:
        self.index, self.dtype = device.index, dtype
        self.card = card_of(device.index)
        self.plans = plans_for(self.card, dtype, allow_tf32)
        self._compiled: dict[Kernel, CompiledKernel] = {}
        # Typed stand-ins for absent tensors. They hold no memory, and are never read.
        self._no_mask = torch.empty(0, dtype=torch.bool, device=device)
        self.no_floats = torch.empty(0, dtype=torch.float32, device=device)
        self._no_tree = Tree(torch.empty(0, dtype=torch.int64, device=device), 0, 0, 0, 1.0)

    def mask(self, word_mask: Tensor | None, words: int) -> Mask:
        if word_mask is None:
            return Mask(self._no_mask, 0, 0, 0, words)
        batch_stride, word_stride = word_mask.stride()
        return Mask(word_mask, batch_stride, word_stride, 1, words)

    def split_pixels(self, scan: Kernel, batch: int, words: int, pixels: int) -> tuple[int, Split]:
        """The programs of a scan, and their shares.

        About one a processor: more would add partial sums, and push each other's tiles out of L2 between
        their first and second reading.
        """
        plan = getattr(self.plans, scan.plan_name)
        groups = batch * ceil_div(words, plan.words)
        split = split_rows(pixels, self.card.processors // groups, plan.rows, _FEWEST_PIXELS)
        return groups * split.parts, split

    def tree(self, parents: Tensor | None, alpha: float) -> Tree:
        if parents is None:
            return self._no_tree
        batch_stride, word_stride = parents.stride()
        return Tree(parents, batch_stride, word_stride, 1, alpha)

    def run(self, kernel: Kernel, programs: int, *arguments: Any) -> None:
        """Launches on the current stream. The grid has one axis, as the others end at 65,535."""
        plan = getattr(self.plans, kernel.plan_name)
        if INTERPRETED:
            kernel.function[(programs,)](*arguments, plan)
            return
        with torch.cuda.device(self.index):
            compiled = self._compiled.get(kernel)
            if compiled is None:
                compiled = self._compiled[kernel] = kernel.compile(self.card.capability, self.dtype, plan)
            stream = torch._C._cuda_getCurrentRawStream(self.index)
            compiled[(programs, 1, 1)](*arguments, plan, stream=stream)


_launcher = functools.cache(Launcher)


def launcher_for(tensor: Tensor) -> Launcher:
    dtype = tensor.dtype
    allow_tf32 = dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
    return _launcher(tensor.device, dtype, allow_tf32)
