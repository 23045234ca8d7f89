"""The operators inside torch: registration, compilation, backend choice and errors."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from refseg_fast import ops
from refseg_fast.ops.cases import make_case
from refseg_fast.ops.registry import BACKENDS
from tests.variants import WORD_VARIANTS

pytestmark = pytest.mark.parametrize("variant", WORD_VARIANTS)


def small_case(variant, device="cpu", batch=2, words=5, **more):
    mask = torch.arange(words) < torch.arange(batch)[:, None] + 2
    return make_case(
        variant, batch=batch, words=words, rows=9, channels=12, word_mask=mask, device=device, **more
    )


def kernel_arguments(case):
    options = {"propagate": (0.1, 0.3), "distribute": (case.options.get("normalize"),)}
    return (*case.inputs, case.options["word_mask"], *options.get(case.operator, (0.3,)))


def test_compiles_once_for_all_lengths(variant, kernel_target):
    torch._dynamo.reset()
    counter = CompileCounterWithBackend("aot_eager")
    operator = getattr(ops, small_case(variant).operator)
    compiled = torch.compile(operator, backend=counter, fullgraph=True, dynamic=True)
    for batch, words in [(2, 5), (3, 3), (4, 7), (2, 20)]:
        case = small_case(variant, kernel_target.device, batch, words).map(torch.Tensor.requires_grad_)
        grads = case.random_grads()
        with ops.use_backend(kernel_target.backend), torch._dynamo.config.patch(error_on_recompile=True):
            results = compiled(*case.inputs, **case.options)
        results = results if isinstance(results, tuple) else (results,)
        found = [*results, *torch.autograd.grad(results, [t for t in case.inputs if t.requires_grad], grads)]
        torch.testing.assert_close(found, case.run(kernel_target.backend, grads))
    assert "refseg_fast" in counter.graphs[-1].code


def test_second_derivative_raises(variant, kernel_target):
    case = small_case(variant, kernel_target.device).map(torch.Tensor.requires_grad_)
    with ops.use_backend(kernel_target.backend):
        loss = case.forward()[0].square().sum()
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(loss, case.inputs[0], create_graph=True)


@pytest.mark.parametrize("empty", ["batch", "words", "rows"])
def test_empty_inputs(variant, kernel_target, empty):
    sizes = {"batch": 2, "words": 3, "rows": 4, "channels": 5}
    case = make_case(
        variant.replace("propagate", "query_attention"), **sizes | {empty: 0}, device=kernel_target.device
    )
    grads = case.random_grads()
    torch.testing.assert_close(case.run(kernel_target.backend, grads), case.run("torch", grads))


def test_default_is_the_kernel_or_else_the_formula(variant):
    case = small_case(variant)
    assert ops.backend_for(getattr(ops, case.operator), *case.inputs) == "cpu"
    assert ops.backend_for(case.operator, *case.map(torch.Tensor.double).inputs) == "torch"
    meta = small_case(variant, "meta")
    assert ops.backend_for(case.operator, *meta.inputs) == "torch"
    assert [r.shape for r in meta.forward()] == [r.shape for r in case.forward()]


def test_func_transforms_take_the_formula(variant):
    case = small_case(variant)
    operator = getattr(ops, case.operator)
    found = torch.func.grad(lambda x: operator(x, *case.inputs[1:], **case.options)[0].square().sum())(
        case.inputs[0]
    )
    leaf = case.inputs[0].clone().requires_grad_()
    operator(leaf, *case.inputs[1:], **case.options)[0].square().sum().backward()
    torch.testing.assert_close(found, leaf.grad, rtol=1e-3, atol=1e-4)


def test_a_named_backend_runs_or_says_why(variant):
    with ops.use_backend("cpu"), pytest.raises(ops.BackendError, match="float64"):
        small_case(variant, dtype=torch.float64).forward()
    with pytest.raises(ValueError, match="choose from cpu"), ops.use_backend("gpu"):
        pass


@pytest.mark.parametrize(
    ("spoil", "error", "message"),
    [
        (lambda t: t[:1], ValueError, "expects"),
        (lambda t: t[0], ValueError, "expects"),
        (lambda t: t.long(), TypeError, "floating dtype"),
        (lambda t: t.to("meta"), ValueError, "one device"),
    ],
)
def test_wrong_inputs_are_explained(variant, spoil, error, message):
    case = small_case(variant)
    case.inputs[1] = spoil(case.inputs[1])
    with pytest.raises(error, match=message):
        case.forward()


def test_wrong_mask_is_explained(variant):
    case = small_case(variant)
    case.options["word_mask"] = case.options["word_mask"][:, :4]
    with pytest.raises(ValueError, match=r"word_mask \[B,T\] = \[2, 5\], got \[2, 4\]"):
        case.forward()


@pytest.mark.parametrize(
    "spoil", [lambda t: t[:1], lambda t: t[0, 0], torch.Tensor.double, lambda t: t[:, :0]]
)
def test_direct_calls_of_the_library_are_checked(variant, spoil):
    case = small_case(variant)
    case.inputs[1] = spoil(case.inputs[1])
    with pytest.raises((RuntimeError, IndexError)):
        BACKENDS["cpu"].kernel(case.operator)(*kernel_arguments(case))
