"""Sample calls of the operators, and their comparison with the float64 formula.

The tests, the benchmarks and `python -m refseg_fast.check` all draw their inputs here.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from refseg_fast import ops

VARIANTS = ("query_attention", "propagate", "gather", "distribute", "distribute_normalized")


@dataclasses.dataclass
class Case:
    """One call: `operator(*inputs, **options)`."""

    operator: str
    inputs: list[Tensor]
    options: dict[str, Any]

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
        case = self.map(lambda t: t.detach().requires_grad_())
        with ops.use_backend(backend):
            results = case.forward()
        used = [(r, g.to(r.dtype)) for r, g in zip(results, grads, strict=True) if g is not None]
        leaves = [t for t in case.inputs if t.requires_grad]
        gradients = torch.autograd.grad(
            [r for r, _ in used], leaves, [g for _, g in used], materialize_grads=True
        )
        return [t.detach() for t in (*results, *gradients)]

    def random_grads(self) -> list[Tensor]:
        generator = torch.Generator().manual_seed(1)
        with ops.use_backend("torch"):
            return [torch.randn(r.shape, generator=generator).to(r) for r in self.forward()]


def make_case(
    variant: str,
    *,
    batch: int,
    words: int,
    rows: int,
    channels: int,
    value_channels: int | None = None,
    heads: int | None = None,
    word_mask: Tensor | None = None,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
    seed: int = 0,
) -> Case:
    """Random inputs, with scores spread enough for the softmax to matter. `rows` counts pixels or queries."""
    generator = torch.Generator().manual_seed(seed)
    leading = (batch, heads) if heads and variant == "query_attention" else (batch,)

    def normal(*shape: int, spread: float = 1) -> Tensor:
        return (torch.randn(*leading, *shape, generator=generator) * spread).to(device, dtype)

    options: dict[str, Any] = {"word_mask": None if word_mask is None else word_mask.to(device)}
    values = channels if value_channels is None else value_channels
    if variant == "query_attention":
        inputs = [normal(rows, channels, spread=2), normal(words, channels), normal(words, values)]
    elif variant == "propagate":
        parents = torch.randint(-1, words, (batch, words), generator=generator).to(device)
        inputs = [normal(words, channels, spread=2), normal(words, channels), normal(words, values), parents]
    elif variant == "gather":
        inputs = [normal(words, channels, spread=2), normal(rows, channels)]
    else:
        attention = normal(words, rows).to(torch.promote_types(dtype, torch.float32)).softmax(-1)
        inputs = [attention, normal(words, channels)]
        options["normalize"] = variant == "distribute_normalized"
    return Case(variant.removesuffix("_normalized"), inputs, options)


def error_share(case: Case, backend: str | None, grads: Sequence[Tensor | None] | None = None) -> float:
    """The worst error in a backend's results and gradients, as a share of what rounding explains.

    Above 1 is a mismatch. The allowance is twice the error of the formula in float32, rounded once, plus
    a few roundings of the tensor's largest value, for another order of summation.
    """
    grads = case.random_grads() if grads is None else grads
    exact = case.map(Tensor.double).run("torch", grads)
    wide = case.map(Tensor.float).run("torch", grads)
    plain = [rounded.copy_(t) for rounded, t in zip(case.run("torch", grads), wide, strict=True)]
    dtype = case.inputs[:2][-1].dtype
    rounding = (32 if dtype == torch.float32 else 2) * torch.finfo(dtype).eps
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
