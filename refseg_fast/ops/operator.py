"""Joins an operator's formula and kernels to autograd, `torch.compile` and `torch.export`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from refseg_fast.ops.choice import BACKENDS, choose
from refseg_fast.ops.formulas import without_autocast

_LIBRARY = torch.library.Library("refseg_fast", "FRAGMENT")
_PLAIN_TENSORS = (Tensor, torch.nn.Parameter)


class Operator:
    """Registers `torch.ops.refseg_fast.<name>` and `<name>_backward`, which take a backend's name last.

    The inputs are the differentiable tensors, then the other tensors, then the options. A backward kernel
    takes the results' gradients (None where unused), the results if it needs them, and the inputs. It
    returns a contiguous gradient for each differentiable input. A linear operator of one tensor gives
    `linear_backward_fake`: its backward takes the gradient alone, so nothing is kept for it.
    """

    def __init__(
        self,
        name: str,
        *,
        differentiable: Sequence[str],
        others: Sequence[str],
        options: Sequence[str],
        results: Sequence[str],
        formula: Callable[..., Any],
        fake: Callable[..., Any],
        backward_needs_results: bool = False,
        linear_backward_fake: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        self.name, self.backward_name = name, f"{name}_backward"
        self.formula = formula
        self.differentiable_count = len(differentiable)
        self.tensor_count = len(differentiable) + len(others)
        self.is_linear = linear_backward_fake is not None
        self.backward_needs_results = backward_needs_results
        # One more for the backend, which both routes pass last.
        self.no_gradients = (None,) * (len(others) + len(options) + 1)

        inputs = [*(f"Tensor {tensor}" for tensor in differentiable), *others, *options, "str backend"]
        leading = [f"Tensor? grad_{result}" for result in results]
        leading += [f"Tensor {result}" for result in results if backward_needs_results]

        def backward_fake(*arguments: Any) -> Any:
            if linear_backward_fake:
                return linear_backward_fake(arguments[0])
            return tuple(t.new_empty(t.shape) for t in arguments[len(leading) :][: len(differentiable)])

        self.registered = _register(name, inputs, len(results), lambda *arguments: fake(*arguments[:-1]))
        kept = inputs[-1:] if self.is_linear else inputs
        backward = _register(self.backward_name, leading + kept, len(differentiable), backward_fake)
        torch.library.register_autograd(
            self.registered,
            lambda ctx, *grads: self._backward(ctx, grads, backward, (ctx.backend,)),
            setup_context=lambda ctx, inputs, output: self._remember(ctx, inputs, output),
            lib=_LIBRARY,
        )
        self._apply = self._eager_route()

    def __call__(self, *inputs: Any) -> Any:
        backend = choose(self.name, inputs)
        if backend is None:
            with without_autocast(inputs[0]):
                return self.formula(*inputs)
        if torch.compiler.is_compiling() or type(inputs[0]) not in _PLAIN_TENSORS or torch._C._is_tracing():
            return self.registered(*inputs, backend.name)
        if torch.is_grad_enabled():
            return self._apply(*inputs, backend)
        return backend.kernel(self.name)(*inputs)

    def _eager_route(self) -> Callable[..., Any]:
        """Skips the dispatcher's Python layers, which take longer than the small kernels do."""

        def forward(ctx: Any, *inputs: Any) -> Any:
            results = inputs[-1].kernel(self.name)(*inputs[:-1])
            self._remember(ctx, inputs, results)
            return results

        def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
            return self._backward(ctx, grads, ctx.backend.kernel(self.backward_name), ())

        methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
        function = type(self.name.title().replace("_", ""), (torch.autograd.Function,), methods)
        # Function.apply itself only adds support for torch.func, which never reaches a kernel.
        return super(torch.autograd.Function, function).apply  # type: ignore[arg-type,misc]

    def _remember(self, ctx: Any, inputs: Sequence[Any], results: Any) -> None:
        ctx.set_materialize_grads(False)
        if self.backward_needs_results:
            ctx.save_for_backward(*results, *inputs[: self.tensor_count])
        elif not self.is_linear:
            ctx.save_for_backward(*inputs[: self.tensor_count])
        ctx.options, ctx.backend = inputs[self.tensor_count : -1], inputs[-1]

    def _backward(
        self, ctx: Any, grads: Sequence[Tensor | None], kernel: Callable[..., Any], extra: tuple[str, ...]
    ) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError(
                f"the {self.name} kernel has no second derivative: "
                'for create_graph=True, run the forward under use_backend("torch")'
            )
        if grads[0] is None and grads[-1] is None:
            return (None,) * self.differentiable_count + self.no_gradients
        gradients = kernel(*grads, *ctx.saved_tensors, *ctx.options, *extra)
        return ((gradients,) if self.is_linear else tuple(gradients)) + self.no_gradients


def _register(name: str, arguments: Sequence[str], result_count: int, fake: Callable[..., Any]) -> Any:
    def run(*inputs: Any) -> Any:
        return BACKENDS[inputs[-1]].kernel(name)(*inputs[:-1])

    results = "Tensor" if result_count == 1 else f"({', '.join(['Tensor'] * result_count)})"
    _LIBRARY.define(f"{name}({', '.join(arguments)}) -> {results}", tags=(torch.Tag.pt2_compliant_tag,))
    _LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"refseg_fast::{name}", fake, lib=_LIBRARY)
    return getattr(torch.ops.refseg_fast, name).default
