"""The operators' values and gradients, on every backend."""

import pytest
import torch

from refseg_fast import ops
from refseg_fast.ops.cases import make_case, relative_error
from tests.variants import WORD_VARIANTS

pytestmark = pytest.mark.parametrize("variant", WORD_VARIANTS)

# batch, words, rows, channels, value channels
SIZES = [(1, 1, 1, 1, 1), (2, 3, 7, 5, 9), (3, 20, 131, 67, 33), (1, 64, 211, 130, 17), (9, 7, 50, 16, 64)]

# Right padding, left padding, holes, nothing real, everything real.
MASK = torch.tensor(
    [[1, 1, 1, 0, 0, 0, 0], [0, 0, 0, 0, 0, 1, 1], [0, 1, 0, 1, 1, 0, 1], [0] * 7, [1] * 7], dtype=torch.bool
)


def masked_case(variant, target, dtype=torch.float32, rows=53):
    sizes = {"batch": 5, "words": 7, "rows": rows, "channels": 19, "value_channels": 21}
    return make_case(variant, **sizes, word_mask=MASK, dtype=dtype, device=target.device)


def word_axes(variant):
    """For the inputs, the results and then the gradients: which axes count words."""
    inputs, results = {
        "query_attention": ([(), (1,), (1,)], [(), (2,)]),
        "propagate": ([(1,), (1,), (1,)], [(1,), (1, 2)]),
        "gather": ([(1,), ()], [(1,), (1,)]),
    }.get(variant, ([(1,), (1,)], [()]))
    return inputs, results


def fill_padding(tensor, axes, value):
    for axis in axes:
        tensor = tensor.masked_fill(~MASK.to(tensor.device).unsqueeze(3 - axis), value)
    return tensor


def assert_identical(first, second):
    for a, b in zip(first, second, strict=True):
        assert torch.equal(a, b)


@pytest.mark.parametrize("sizes", SIZES, ids=str)
def test_matches_float64(variant, target, dtype, sizes):
    names = ("batch", "words", "rows", "channels", "value_channels")
    case = make_case(variant, **dict(zip(names, sizes, strict=True)), dtype=dtype, device=target.device)
    assert relative_error(case, target.backend) <= 1


@pytest.mark.parametrize("rows", [5, 150])
def test_any_mask_pattern(variant, target, dtype, rows):
    assert relative_error(masked_case(variant, target, dtype, rows), target.backend) <= 1


def test_padded_slots_affect_nothing_and_come_back_zero(variant, target, dtype):
    clean = masked_case(variant, target, dtype)
    input_axes, result_axes = word_axes(variant)
    grads = clean.random_grads()
    expected = clean.run(target.backend, grads)

    dirty = masked_case(variant, target, dtype)
    for index, axes in enumerate(input_axes):
        dirty.inputs[index] = fill_padding(dirty.inputs[index], axes, torch.nan)
    if variant == "propagate":
        dirty.inputs[3] = dirty.inputs[3].masked_fill(~MASK.to(target.device), 2**40)
    dirty_grads = [fill_padding(g, axes, torch.nan) for g, axes in zip(grads, result_axes, strict=True)]
    assert_identical(dirty.run(target.backend, dirty_grads), expected)

    for tensor, axes in zip(expected, result_axes + input_axes, strict=True):
        assert torch.equal(fill_padding(tensor, axes, 0), tensor)
        assert not tensor[3].any()
        assert tensor[4].any()


@pytest.mark.parametrize("used", [0, 1])
def test_each_result_is_differentiable_alone(variant, target, used):
    case = masked_case(variant, target)
    grads = case.random_grads()
    kept = [grad if index == used % len(grads) else None for index, grad in enumerate(grads)]
    assert relative_error(case, target.backend, kept) <= 1


LAYOUTS = {
    "transposed": lambda t: t.mT.contiguous().mT,
    "every_other": lambda t: t.repeat_interleave(2, -1)[..., ::2],
    "misaligned": lambda t: torch.cat([t[..., :1], t], -1)[..., 1:],
    "batch_last": lambda t: t.movedim(0, -1).contiguous().movedim(-1, 0),
    "shared_by_batch": lambda t: t[:1].expand_as(t),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_strides(variant, target, dtype, layout):
    case = masked_case(variant, target, dtype)
    case.inputs = [LAYOUTS[layout](t) for t in case.inputs]
    case.options["word_mask"] = LAYOUTS[layout](case.options["word_mask"])
    assert relative_error(case, target.backend, [LAYOUTS[layout](g) for g in case.random_grads()]) <= 1


def test_gradient_expanded_from_a_scalar(variant, target):
    case = masked_case(variant, target)
    first, *rest = case.random_grads()
    grads = [first.new_full((), 0.5).expand_as(first), *(g[:1, :1].expand_as(g) for g in rest)]
    assert relative_error(case, target.backend, grads) <= 1


def test_repeats_bit_for_bit(variant, target):
    case = make_case(variant, batch=3, words=11, rows=300, channels=70, device=target.device)
    grads = case.random_grads()
    assert_identical(case.run(target.backend, grads), case.run(target.backend, grads))


def test_scores_far_beyond_the_range_of_exp(variant, target):
    case = masked_case(variant, target, rows=150)
    # Whole numbers keep the scores exact, so only the softmax's own guard is on trial.
    case = case.map(lambda t: (t * 4).round()) if "distribute" not in variant else case.map(lambda t: t * 1e4)
    case.options |= {} if "distribute" in variant else {"scale": -2.0}
    with ops.use_backend(target.backend):
        results = case.forward()
    for ours, exact in zip(
        results, case.map(torch.Tensor.double).run("torch", case.random_grads()), strict=False
    ):
        torch.testing.assert_close(ours.double(), exact, rtol=1e-5, atol=1e-5 * exact.abs().max().item())


def test_nan_in_a_real_word_is_not_hidden(variant, target):
    case = masked_case(variant, target)
    case.inputs[1][4, 2, 3] = torch.nan
    with ops.use_backend(target.backend):
        result = case.forward()[0]
    assert result[4].isnan().any()
    assert result[:4].isfinite().all()


@pytest.mark.parametrize("masked", [False, True])
def test_follows_autocast(variant, target, masked):
    for dtype in target.dtypes[1:]:
        case = masked_case(variant, target)
        case.options["word_mask"] = case.options["word_mask"].long() if masked else None
        cast = case.map(lambda t, dtype=dtype: t.to(dtype))
        if "distribute" in variant:
            cast.inputs[0] = case.inputs[0]
        grads = cast.random_grads()
        with torch.autocast(target.device, dtype=dtype), ops.use_backend(target.backend):
            leaves = case.map(lambda t: t.requires_grad_())
            results = leaves.forward()
        torch.autograd.backward(results, grads)
        found = [*results, *(t.grad for t in leaves.inputs if t.requires_grad)]
        expected = cast.run(target.backend, grads)
        assert results[0].dtype == dtype
        assert_identical([t.float() for t in found], [t.float() for t in expected])
