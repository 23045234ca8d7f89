"""What is particular to the operators without words, and their formulas against torch's own layers."""

import pytest
import torch
import torch.nn.functional as F

from refseg_fast import ops
from refseg_fast.ops.cases import make_case, relative_error
from refseg_fast.ops.registry import OPERATORS


def case_on(target, variant, **sizes):
    if target.backend not in ("torch", *OPERATORS[variant].kernels):
        pytest.skip(f"{target.backend} has no kernel for {variant}")
    return make_case(
        variant, **{"batch": 2, "words": 1, "rows": 70, "channels": 19} | sizes, device=target.device
    )


@pytest.mark.parametrize("used", [0, 1])
def test_each_state_of_the_cell_is_differentiable_alone(target, used):
    case = case_on(target, "conv_lstm_cell")
    grads = [grad if index == used else None for index, grad in enumerate(case.random_grads())]
    assert relative_error(case, target.backend, grads) <= 1


def test_an_image_that_does_not_exist_gives_no_number(target):
    case = case_on(target, "mutan")
    case.inputs[2][1] = 2
    with ops.use_backend(target.backend):
        if target.backend == "triton":  # A GPU kernel cannot raise.
            assert case.forward()[0].isnan().all((1, 2)).tolist() == [False, True, False, False]
        else:
            with pytest.raises((RuntimeError, IndexError), match=r"holds 2 for 2 images|out of"):
                case.forward()


@pytest.mark.parametrize("offset", [0, 1000])
def test_batch_norm_is_torch_s_whatever_the_mean(target, offset):
    rows, weight, bias = case_on(target, "batch_norm").inputs
    with ops.use_backend(target.backend):
        activated, (mean, variance) = ops.batch_norm(rows := rows + offset, weight, bias, eps=0.01, slope=0.2)
    wide = rows.double().flatten(0, 1)
    expected = F.leaky_relu(
        F.batch_norm(wide, None, None, weight.double(), bias.double(), True, eps=0.01), 0.2
    )
    torch.testing.assert_close(
        activated.flatten(0, 1), expected.float(), rtol=0, atol=3e-4 if offset else 1e-5
    )
    torch.testing.assert_close(
        (variance, mean), tuple(t.float() for t in torch.var_mean(wide, 0, correction=0))
    )


def test_frozen_norm_is_torch_s_and_keeps_nan(target):
    rows, *vectors = case_on(target, "frozen_norm").inputs
    rows[0, 3, 2], shortcut = torch.nan, torch.randn_like(rows)
    normed = F.batch_norm(rows.mT, *vectors).mT
    with ops.use_backend(target.backend):
        before = ops.frozen_norm(rows, *vectors, shortcut, slope=0)
        after = ops.frozen_norm(rows, *vectors, shortcut, slope=0.1, shortcut_last=True)
    expected = ((normed + shortcut).relu(), F.leaky_relu(normed, 0.1) + shortcut)
    torch.testing.assert_close((before, after), expected, equal_nan=True)


def test_frozen_norm_gives_gradients_by_its_formula():
    rows, mean, variance, weight, bias = make_case("frozen_norm", batch=1, words=1, rows=3, channels=4).inputs
    ops.frozen_norm(rows.requires_grad_(), mean, variance, weight, bias).sum().backward()
    torch.testing.assert_close(rows.grad, (weight / (variance + 1e-5).sqrt()).expand_as(rows))


def test_unit_length_is_torch_s_down_to_a_zero_row(target):
    case = case_on(target, "unit_length")
    (rows,), appended = case.inputs, torch.randn(70, 11, device=target.device)
    rows[0, 2], rows[1, 5] = 0, 1e-9
    with ops.use_backend(target.backend):
        found = ops.unit_length(rows, length=2, appended=appended)
    torch.testing.assert_close(
        found, torch.cat([2 * F.normalize(rows, dim=2, eps=1e-6), appended.expand(2, -1, -1)], 2)
    )
    assert relative_error(case, target.backend) <= 1
