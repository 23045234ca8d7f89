"""The paths inside the CPU kernels that only some sizes and values reach."""

import pytest
import torch

from refseg_fast import ops
from refseg_fast.ops.cases import make_case, relative_error, variants
from tests.variants import WORD_VARIANTS

each_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)

# Words, rows and channels.
SIZES = {
    "one half of a pair of vectors": (5, 49, 80),
    "more than a half": (6, 47, 113),
    "a turned tile": (33, 35, 62),
    "too odd to turn": (33, 35, 61),
    "a table too large for the stack": (65, 50, 34),
    "rows that share a cache set": (19, 99, 1024),
}


@each_dtype
@pytest.mark.parametrize("path", SIZES)
@pytest.mark.parametrize("variant", WORD_VARIANTS)
def test_each_path(variant, cpu_target, dtype, path):
    words, rows, channels = SIZES[path]
    case = make_case(variant, batch=1, words=words, rows=rows, channels=channels, dtype=dtype)
    assert relative_error(case, "cpu") <= 1


@pytest.mark.parametrize("variant", variants("cpu"))
def test_scratch_rows_that_are_spaced_out(variant, cpu_target):
    case = make_case(variant, batch=2, words=3, rows=20, channels=256, dtype=torch.float16)
    assert relative_error(case, "cpu") <= 1


def test_bfloat16_takes_the_dot_product_instruction(cpu_target):
    """It shows by its rounding of the attention, which the formula shares."""
    attention, nodes = torch.tensor([[[1 + 2**-10], [1]]]), torch.tensor([[[1], [-1]]], dtype=torch.bfloat16)
    native = cpu_target.instruction_set == "avx512_bf16" and "AMD" in torch.cpu.get_capabilities()["cpu_name"]
    with ops.use_backend("cpu"):
        assert ops.distribute(attention, nodes).item() == (0 if native else 2**-10)


def normalized_case(dtype):
    return make_case("distribute_normalized", batch=1, words=4, rows=150, channels=64, dtype=dtype)


@each_dtype
@pytest.mark.parametrize("pixel", [0, 60, 149])
def test_nodes_that_cancel_in_one_tile_of_several(cpu_target, dtype, pixel):
    case = normalized_case(dtype)
    attention, nodes = case.inputs
    nodes[0, 1] = -nodes[0, 0] + 0.02 * nodes[0, 1]
    attention[0, 1] = 0
    attention[0, :, pixel] = torch.tensor([0.3003, 0.3011, 0, 0])
    assert relative_error(case, "cpu") <= 1
    # That pixel's gradients are the largest by far, and would hide the others' errors.
    (grad,) = case.random_grads()
    grad[0, pixel] = 0
    assert relative_error(case, "cpu", [grad]) <= 1


@each_dtype
def test_a_gradient_that_is_almost_along_the_pixels(cpu_target, dtype):
    """As near the optimum of a cosine loss, where the norm takes nearly all of it away."""
    case = normalized_case(dtype)
    grad = case.forward()[0] + 0.005 * case.random_grads()[0]
    assert relative_error(case, "cpu", [grad]) <= 1


def test_nodes_whose_squares_overflow(cpu_target):
    case = normalized_case(torch.float32)
    case.inputs = [case.inputs[0] * 1e-20, case.inputs[1] * 1e20]
    assert relative_error(case, "cpu") <= 1


def test_what_all_values_share_cancels_despite_rounded_weights(cpu_target):
    case = make_case("query_attention", batch=2, words=9, rows=16, channels=64, dtype=torch.bfloat16)
    case.inputs[2] += 30
    assert relative_error(case, "cpu") <= 1
