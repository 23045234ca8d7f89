"""What holds for every kernel of every operator. The cases come from its declaration."""

import pytest
import torch

from refseg_fast import ops
from refseg_fast.ops.cases import make_case, relative_error, variants
from refseg_fast.ops.registry import BACKENDS, OPERATORS

# batch, words, rows, channels
SIZES = [(1, 1, 1, 3), (1, 9, 211, 67), (3, 7, 50, 16), (9, 2, 37, 136)]

each_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)


def case_of(pair, sizes=(2, 7, 71, 19), dtype=torch.float32):
    (variant, target), (batch, words, rows, channels) = pair, sizes
    if dtype not in target.dtypes:
        pytest.skip(f"{target} cannot compute in {dtype}")
    mask = (torch.arange(words) + torch.arange(batch)[:, None]) % 5 != 3
    sizes = {"batch": batch, "words": words, "rows": rows, "channels": channels}
    return make_case(variant, **sizes, word_mask=mask, dtype=dtype, device=target.device), target.backend


@each_dtype
@pytest.mark.parametrize("sizes", SIZES, ids=str)
def test_matches_float64(pair, sizes, dtype):
    assert relative_error(*case_of(pair, sizes, dtype)) <= 1


def test_any_strides(pair):
    case, backend = case_of(pair)
    case = case.map(lambda t: t.repeat_interleave(2, -1)[..., ::2] if t.dim() == 1 else t.mT.contiguous().mT)
    assert relative_error(case, backend, [g[:, :1].expand_as(g) for g in case.random_grads()]) <= 1


@pytest.mark.parametrize("factor", [1e-4, 1e3])
def test_tiny_and_saturated_inputs(pair, factor):
    case, backend = case_of(pair)
    if case.operator in ("gather", "propagate", "query_attention"):
        factor = min(
            factor, 5
        )  # A softmax magnifies the rounding of large scores. test_contract has exact ones.
    case.inputs[0] = case.inputs[0] * factor
    assert relative_error(case, backend) <= 1


def test_repeats_bit_for_bit(pair):
    case, backend = case_of(pair, (3, 11, 100, 70))
    grads = case.random_grads()
    torch.testing.assert_close(case.run(backend, grads), case.run(backend, grads), rtol=0, atol=0)


@pytest.mark.once_per_backend
def test_both_passes_run_the_named_kernels(pair, monkeypatch):
    (case, name), used = case_of(pair), []
    lookup = BACKENDS[name].kernel
    monkeypatch.setattr(BACKENDS[name], "kernel", lambda kernel: used.append(kernel) or lookup(kernel))
    case.run(name, case.random_grads())  # Its backward is outside use_backend.
    passes = 2 if OPERATORS[case.operator].differentiable_count else 1
    assert used == [case.operator, f"{case.operator}_backward"][:passes]
    with ops.use_backend(name):
        assert ops.backend_for(case.operator, *case.inputs, **case.options) == name


@pytest.mark.once_per_backend
def test_opcheck(pair, monkeypatch):
    (case, name), calls = case_of(pair, (2, 5, 9, 6)), []
    operator = OPERATORS[case.operator]
    with monkeypatch.context() as patch, ops.use_backend("torch"):
        patch.setattr(
            operator, "formula", lambda *a, formula=operator.formula: calls.append(a) or formula(*a)
        )
        case.map(torch.Tensor.requires_grad_ if operator.differentiable_count else torch.clone).forward()
    count = operator.differentiable_count
    arguments = (*(t.detach().clone().requires_grad_() for t in calls[0][:count]), *calls[0][count:], name)
    report = torch.library.opcheck(operator.registered, arguments)
    assert set(report.values()) == {"SUCCESS"}


@pytest.mark.parametrize("variant", variants())
def test_an_empty_batch_takes_the_formula(variant):
    case = make_case(variant, batch=0, words=3, rows=4, channels=5)
    assert ops.backend_for(case.operator, *case.inputs) == "torch"
