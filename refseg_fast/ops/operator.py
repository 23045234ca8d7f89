"""Joins an operator's formula and kernels to autograd, `torch.compile` and `torch.export`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from refseg_fast._torch_private import direct_apply, is_jit_tracing
from refseg_fast.ops import trials
from refseg_fast.ops.backend import Backend, Sizes
from refseg_fast.ops.cases import Draw, Inputs, Shape
from refseg_fast.ops.choice import Kernel, choose
from refseg_fast.ops.formulas import without_autocast
from refseg_fast.ops.registry import BACKENDS, OPERATORS, request

_LIBRARY = torch.library.Library("refseg_fast", "FRAGMENT")
_PLAIN_TENSORS = (Tensor, torch.nn.Parameter)
# Large enough for several warps in a block, several blocks for a sample, and several tiles for a block.
TRIAL_SHAPE = Shape(batch=12, words=20, rows=1500, channels=264)


class Operator:
    """Registers `torch.ops.refseg_fast.<name>` and `<name>_backward`, which take a backend's name last.

    The inputs are the differentiable tensors, then the other tensors, then the options. A backward kernel
    takes the results' gradients (None where unused), the kept results, and the inputs. It returns a
    contiguous gradient for each differentiable input.

    Args:
        formula: The operator in plain torch. It is the `torch` backend, and what kernels are compared with.
        sizes: From the inputs, or from the public function's arguments, to their `Sizes`.
        cases: For each way of calling the public function, from a `Draw` to its inputs and options.
        kernels: The backends that have a kernel of this name, in the order in which the default tries them.
        fake: From the inputs to empty results, for the compiler. By default the formula.
        kept_results: The results that the backward needs.
        dtype_input: Which input has the dtype that the operator computes in.
        trial_shape: Where kernels are compared with the formula on a new card.
        typical_shape: Where `check --tune` times them.
        float32_roundings: How many roundings of a tensor's largest value a kernel may be off, in float32.
        linear_backward_fake: Marks a linear operator of one tensor, whose backward takes the gradient alone.
    """

    def __init__(
        self,
        name: str,
        *,
        differentiable: Sequence[str],
        others: Sequence[str] = (),
        options: Sequence[str] = (),
        results: Sequence[str],
        formula: Callable[..., Any],
        sizes: Callable[..., Sizes],
        cases: dict[str, Callable[[Draw], Inputs]],
        kernels: dict[str, Kernel],
        fake: Callable[..., Any] | None = None,
        kept_results: Sequence[str] = (),
        dtype_input: int = 0,
        trial_shape: Shape = TRIAL_SHAPE,
        typical_shape: Shape = Shape(batch=8, words=20, rows=1600, channels=1000),  # noqa: B008 - a tuple
        float32_roundings: int = 32,
        linear_backward_fake: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        self.name, self.backward_name = name, f"{name}_backward"
        self.formula, self.sizes, self.cases, self.kernels = formula, sizes, cases, kernels
        self.dtype_input, self.trial_shape, self.typical_shape = dtype_input, trial_shape, typical_shape
        self.float32_roundings = float32_roundings
        self.differentiable_count = len(differentiable)
        self.tensor_count = len(differentiable) + len(others)
        self.is_linear = linear_backward_fake is not None
        self.kept = [results.index(result) for result in kept_results]
        # One more for the backend, which both routes pass last.
        self.no_gradients = (None,) * (len(others) + len(options) + 1)
        OPERATORS[name] = self

        inputs = [*(f"Tensor {tensor}" for tensor in differentiable), *others, *options, "str backend"]
        fake = fake or formula
        self.registered = _register(name, inputs, len(results), lambda *arguments: fake(*arguments[:-1]))
        self._apply = self._eager_route()
        if not differentiable:
            return
        leading = [f"Tensor? grad_{result}" for result in results] + [f"Tensor {r}" for r in kept_results]

        def backward_fake(*arguments: Any) -> Any:
            if linear_backward_fake:
                return linear_backward_fake(arguments[0])
            gradients = [t.new_empty(t.shape) for t in arguments[len(leading) :][: len(differentiable)]]
            return gradients[0] if len(gradients) == 1 else tuple(gradients)

        kept = inputs[-1:] if self.is_linear else inputs
        backward = _register(self.backward_name, leading + kept, len(differentiable), backward_fake)
        torch.library.register_autograd(
            self.registered,
            lambda ctx, *grads: self._backward(ctx, grads, lambda *given: backward(*given, ctx.backend)),
            setup_context=lambda ctx, inputs, output: self._remember(ctx, inputs, output),
            lib=_LIBRARY,
        )

    def __call__(self, *inputs: Any) -> Any:
        like = inputs[self.dtype_input]
        backend = choose(self, self.sizes(*inputs), like, like.dtype)
        if backend is None:
            return self.by_formula(*inputs)
        if torch.compiler.is_compiling() or type(inputs[0]) not in _PLAIN_TENSORS or is_jit_tracing():
            return self.registered(*inputs, backend.name)
        if self.differentiable_count and torch.is_grad_enabled():
            return self._apply(*inputs, backend)
        return self._forward(backend, inputs)

    def by_formula(self, *inputs: Any) -> Any:
        with without_autocast(inputs[0]):
            return self.formula(*inputs)

    def _forward(self, backend: Backend, inputs: Sequence[Any]) -> Any:
        try:
            return backend.kernel(self.name)(*inputs)
        except Exception as error:
            self._set_aside_or_raise(backend, request.name, inputs, error)
        return self.by_formula(*inputs)

    def _set_aside_or_raise(
        self, backend: Backend, named: str | None, inputs: Sequence[Any], error: Exception
    ) -> None:
        """A kernel that passed its trial may still fail to build for another width, or on another day."""
        if (
            named
            or not backend.needs_trial
            or isinstance(error, torch.OutOfMemoryError | torch.AcceleratorError)
        ):
            raise error
        like = inputs[self.dtype_input]
        trials.set_aside(self.name, backend.name, like.device, like.dtype, trials.cause_of(error))

    def _eager_route(self) -> Callable[..., Any]:
        """Skips the dispatcher's Python layers, which take longer than the small kernels do."""

        def forward(ctx: Any, *inputs: Any) -> Any:
            results = self._forward(inputs[-1], inputs[:-1])
            self._remember(ctx, inputs, results)
            ctx.named = request.name
            return results

        def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
            def kernel(*given: Any) -> Any:
                inputs = given[len(grads) + len(self.kept) :]
                try:
                    return ctx.backend.kernel(self.backward_name)(*given)
                except Exception as error:
                    self._set_aside_or_raise(ctx.backend, ctx.named, inputs, error)
                return self._formula_gradients(grads, inputs)

            return self._backward(ctx, grads, kernel)

        methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
        return direct_apply(type(self.name.title().replace("_", ""), (torch.autograd.Function,), methods))

    def _formula_gradients(self, grads: Sequence[Tensor | None], inputs: Sequence[Any]) -> Any:
        leaves = [tensor.detach().requires_grad_() for tensor in inputs[: self.differentiable_count]]
        with torch.enable_grad():
            results = self.by_formula(*leaves, *inputs[self.differentiable_count :])
        results = results if isinstance(results, tuple) else (results,)
        used = [index for index, grad in enumerate(grads) if grad is not None]
        given: Any = [grads[index] for index in used]
        return torch.autograd.grad([results[index] for index in used], leaves, given, materialize_grads=True)

    def _remember(self, ctx: Any, inputs: Sequence[Any], results: Any) -> None:
        ctx.set_materialize_grads(False)
        if not self.is_linear:
            ctx.save_for_backward(*[results[index] for index in self.kept], *inputs[: self.tensor_count])
        ctx.options, ctx.backend = inputs[self.tensor_count : -1], inputs[-1]

    def _backward(
        self, ctx: Any, grads: Sequence[Tensor | None], kernel: Callable[..., Any]
    ) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError(
                f"the {self.name} kernel has no second derivative: "
                'for create_graph=True, run the forward under use_backend("torch")'
            )
        if grads[0] is None and all(grad is None for grad in grads[1:]):
            return (None,) * self.differentiable_count + self.no_gradients
        gradients = kernel(*grads, *ctx.saved_tensors, *ctx.options)
        return ((gradients,) if isinstance(gradients, Tensor) else tuple(gradients)) + self.no_gradients


def _register(name: str, arguments: Sequence[str], result_count: int, fake: Callable[..., Any]) -> Any:
    def run(*inputs: Any) -> Any:
        return BACKENDS[inputs[-1]].kernel(name)(*inputs[:-1])

    results = "Tensor" if result_count == 1 else f"({', '.join(['Tensor'] * result_count)})"
    _LIBRARY.define(f"{name}({', '.join(arguments)}) -> {results}", tags=(torch.Tag.pt2_compliant_tag,))
    _LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"refseg_fast::{name}", fake, lib=_LIBRARY)
    return getattr(torch.ops.refseg_fast, name).default
