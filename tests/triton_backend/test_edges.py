"""Sizes and values that are hard for these kernels in particular. They need a GPU, or the interpreter."""

import pytest
import torch

from refseg_fast import ops
from refseg_fast.ops.cases import make_case, relative_error
from refseg_fast.ops.registry import BACKENDS
from tests.variants import WORD_VARIANTS

TRITON = BACKENDS["triton"]
pytestmark = pytest.mark.skipif(
    TRITON.unusable is not None, reason=f"{TRITON.unusable}: test_interpreted.py runs these instead"
)


def half_case(variant, **sizes):
    return make_case(variant, **sizes, dtype=torch.float16, device=TRITON.device_type)


@pytest.mark.parametrize("channels", [1000, 2048])
@pytest.mark.parametrize("variant", WORD_VARIANTS)
def test_many_channels(variant, channels):
    assert relative_error(half_case(variant, batch=1, words=3, rows=30, channels=channels), "triton") <= 1


@pytest.mark.parametrize("variant", WORD_VARIANTS)
def test_several_tiles_a_program_with_padding_in_both_blocks_of_words(variant):
    mask = torch.arange(37) % 5 != torch.tensor([[0], [3]])
    case = half_case(variant, batch=2, words=37, rows=450, channels=8, word_mask=mask)
    assert relative_error(case, "triton") <= 1


def test_a_query_for_every_pixel():
    case = half_case("query_attention", batch=1, words=5, rows=14_400, channels=8)
    assert relative_error(case, "triton") <= 1


def test_tiny_attention_does_not_underflow_in_float16():
    attention = torch.full((1, 2, 5), 1e-9, device=TRITON.device_type)
    nodes = torch.full((1, 2, 8), 1e4, dtype=torch.float16, device=TRITON.device_type, requires_grad=True)
    with ops.use_backend("triton"):
        pixels = ops.distribute(attention, nodes)
    pixels.backward(torch.full_like(pixels, 1e4))
    torch.testing.assert_close(pixels, torch.full_like(pixels, 2e-5), rtol=0.01, atol=0)
    torch.testing.assert_close(nodes.grad, torch.full_like(nodes, 5e-5), rtol=0.01, atol=0)


def test_tiny_score_gradients_do_not_underflow_in_float16():
    # The scores' gradient is about 1e-8, which float16 cannot hold, and both inputs' are large enough for it.
    case = half_case("gather", batch=1, words=2, rows=40, channels=8).map(lambda t: t * 1e4)
    case.options["scale"] = 1e-9
    grads = [None, case.random_grads()[1] * 400]
    for ours, exact in zip(
        case.run("triton", grads)[2:], case.map(torch.Tensor.double).run("torch", grads)[2:], strict=True
    ):
        torch.testing.assert_close(ours.double(), exact, rtol=0, atol=0.005 * exact.abs().max().item())


@pytest.mark.parametrize("variant", WORD_VARIANTS)
def test_too_many_words_are_refused(variant):
    case = half_case(variant, batch=1, words=65, rows=3, channels=8)
    with ops.use_backend("triton"), pytest.raises(ops.BackendError, match="at most 64 words"):
        case.forward()
    assert ops.backend_for(case.operator, *case.inputs) != "triton"
