"""Sample calls of the operators, and their comparison with the float64 formula.

The tests, the benchmarks and `python -m refseg_fast.check` all draw their inputs here.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from refseg_fast import ops
from refseg_fast.ops.registry import OPERATORS, use_backend

Inputs = tuple[list[Tensor], dict[str, Any]]
"""The positional and keyword arguments of a call."""


class Shape(NamedTuple):
    batch: int
    words: int
    rows: int
    channels: int


@dataclasses.dataclass
class Draw:
    """The sizes of a sample call, and its random numbers. `rows` counts pixels or queries."""

    batch: int
    words: int
    rows: int
    channels: int
    value_channels: int | None = None
    heads: int | None = None
    word_mask: Tensor | None = None
    dtype: torch.dtype = torch.float32
    device: torch.device | str = "cpu"
    seed: int = 0

    def __post_init__(self) -> None:
        self.generator = torch.Generator().manual_seed(self.seed)
        self.word_mask = None if self.word_mask is None else self.word_mask.to(self.device)

    def normal(self, *shape: int, spread: float = 1) -> Tensor:
        return (torch.randn(*shape, generator=self.generator) * spread).to(self.device, self.dtype)

    def weights(self, *shape: int) -> Tensor:
        """In float32 at least, as a layer's weights are under autocast."""
        return self.normal(*shape).to(torch.promote_types(self.dtype, torch.float32))

    def integers(self, low: int, high: int, *shape: int) -> Tensor:
        return torch.randint(low, high, shape, generator=self.generator).to(self.device)


@dataclasses.dataclass
class Case:
    """One call: `operator(*inputs, **options)`."""

    operator: str
    inputs: list[Tensor]
    options: dict[str, Any]

    @property
    def declaration(self) -> Any:
        return OPERATORS[self.operator.replace("tree_adjacency", "propagate")]

    def map(self, change: Callable[[Tensor], Tensor]) -> "Case":
        """The same call with every floating input changed."""
        return dataclasses.replace(
            self, inputs=[change(t) if t.is_floating_point() else t for t in self.inputs]
        )

    def forward(self, namespace: Any = ops) -> tuple[Tensor, ...]:
        results = getattr(namespace, self.operator)(*self.inputs, **self.options)
        return results if isinstance(results, tuple) else (results,)

    def run(self, backend: str | None, grads: Sequence[Tensor | None]) -> list[Tensor]:
        """The results, then the inputs' gradients. A result whose gradient is None goes unused."""
        differentiable = self.declaration.differentiable_count
        case = self.map(lambda t: t.detach().requires_grad_(differentiable > 0))
        with use_backend(backend):
            results = case.forward()
        if not differentiable:
            return list(results)
        used = [
            (r, g.to(r.dtype))
            for r, g in zip(results, grads, strict=True)
            if g is not None and r.requires_grad
        ]
        leaves = [t for t in case.inputs if t.requires_grad]
        gradients = torch.autograd.grad(
            [r for r, _ in used], leaves, [g for _, g in used], materialize_grads=True
        )
        return [t.detach() for t in (*results, *gradients)]

    def random_grads(self) -> list[Tensor]:
        generator = torch.Generator().manual_seed(1)
        with use_backend("torch"):
            return [torch.randn(r.shape, generator=generator).to(r) for r in self.forward()]


def variants(backend: str | None = None) -> dict[str, Any]:
    """The name of each sample call, with its operator. With a backend, those that it has a kernel for."""
    operators = [
        operator for operator in OPERATORS.values() if backend is None or backend in operator.kernels
    ]
    return {variant: operator for operator in operators for variant in operator.cases}


def make_case(variant: str, **sizes: Any) -> Case:
    """Random inputs for a `Draw` of these sizes, with scores spread enough for a softmax to matter."""
    operator = variants()[variant]
    return Case(operator.name, *operator.cases[variant](Draw(**sizes)))


def trial_case(variant: str, dtype: torch.dtype, device: torch.device | str) -> Case:
    """A call that can show a race, with sentences of one word, of every word, and in between."""
    shape = variants()[variant].trial_shape
    if torch.device(device).type == "cpu":  # No race depends on the size there, and float64 is slow.
        shape = Shape(3, shape.words, min(shape.rows, 150), min(shape.channels, 72))
    word_mask = torch.arange(shape.words) < torch.linspace(1, shape.words, shape.batch)[:, None]
    return make_case(variant, **shape._asdict(), word_mask=word_mask, dtype=dtype, device=device)


def relative_error(case: Case, backend: str | None, grads: Sequence[Tensor | None] | None = None) -> float:
    """The worst error in a backend's results and gradients, as a share of what rounding explains.

    Above 1 is a mismatch. The allowance is twice the error of the formula in float32, rounded once, plus
    a few roundings of the tensor's largest value, for another order of summation.
    """
    grads = case.random_grads() if grads is None else grads
    exact = case.map(Tensor.double).run("torch", grads)
    wide = case.map(Tensor.float).run("torch", grads)
    plain = [rounded.copy_(t) for rounded, t in zip(case.run("torch", grads), wide, strict=True)]
    dtype = plain[0].dtype
    rounding = (case.declaration.float32_roundings if dtype == torch.float32 else 2) * torch.finfo(dtype).eps
    if dtype == torch.float32 and plain[0].is_cuda and torch.backends.cuda.matmul.fp32_precision == "tf32":
        rounding = 4 * torch.finfo(torch.float16).eps  # TF32 has float16's digits, and may truncate to them.
    if backend == "torch" and dtype == torch.bfloat16:
        rounding *= 4  # It rounds the scores too, as eager PyTorch does.
    worst = 0.0
    for ours, theirs, truth in zip(case.run(backend, grads), plain, exact, strict=True):
        if ours.shape != theirs.shape or ours.dtype != theirs.dtype or not ours.isfinite().all():
            return torch.inf
        if ours.numel():
            # A gradient that cancels to zero, as through a softmax over one value, keeps its terms' rounding.
            size = truth.abs().max().item() if truth.abs().max() > 1e-9 else _cancelled_size(exact)
            allowance = 2 * (theirs - truth).abs().max().item() + rounding * size + torch.finfo(dtype).tiny
            worst = max(worst, (ours - truth).abs().max().item() / allowance)
    return worst


def _cancelled_size(tensors: Sequence[Tensor]) -> float:
    return 4 * max(t.abs().max().item() for t in tensors if t.numel())
