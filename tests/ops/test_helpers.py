"""The models' helper operators, which have CPU kernels only."""

import pytest
import torch

from refseg_fast import ops
from refseg_fast.ops.cases import Case, error_share, make_case

# batch, pixels, channels
SIZES = [(1, 1, 3), (1, 211, 67), (3, 50, 16), (9, 37, 21)]


def mutan_case(batch, pixels, channels, dtype=torch.float32):
    torch.manual_seed(0)
    # Out of order, and with the last of several images unused.
    image_index = torch.randint(max(batch - 1, 1), (2 * batch,))
    inputs = [torch.randn(batch, pixels, 5 * channels), torch.randn(2 * batch, 5, channels) / 2, image_index]
    return Case("mutan", inputs, {"length": 3.0}).map(lambda t: t.to(dtype))


def conv_lstm_cell_case(batch, pixels, channels, dtype=torch.float32):
    torch.manual_seed(0)
    states = [(torch.randn(batch, pixels, width) + 0.5).to(dtype) for width in (4 * channels, channels)]
    return Case("conv_lstm_cell", [*states, *torch.randn(13, channels).split([5, 5, 3])], {})


def attend_case(batch, pixels, channels, dtype=torch.float32):
    sizes = {"batch": batch, "heads": 2, "words": pixels + 2, "rows": pixels, "channels": channels}
    mask = (torch.arange(pixels + 2) + torch.arange(batch)[:, None]) % 5 != 0
    case = make_case("query_attention", **sizes, word_mask=mask, dtype=dtype)
    return Case("attend", case.inputs, case.options)


def sum_taps_case(batch, pixels, channels, dtype=torch.float32):
    torch.manual_seed(0)
    return Case("sum_taps", [torch.randn(batch, pixels % 7, pixels % 9, 9 * channels).to(dtype)], {})


def word_linear_case(batch, pixels, channels, dtype=torch.float32, transposed=False):
    torch.manual_seed(0)
    inputs = [torch.randn(batch, 7, pixels if transposed else channels), torch.randn(pixels, channels)]
    options = {"word_mask": torch.rand(batch, 7) < 0.7, "transposed": transposed}
    return Case("word_linear", inputs, options).map(lambda t: t.to(dtype))


def transposed_linear_case(*sizes):
    return word_linear_case(*sizes, transposed=True)


@pytest.fixture(
    params=[
        word_linear_case,
        transposed_linear_case,
        sum_taps_case,
        attend_case,
        mutan_case,
        conv_lstm_cell_case,
    ]
)
def make(request):
    return request.param


@pytest.fixture
def target(cpu_target):
    return cpu_target


@pytest.mark.parametrize("sizes", SIZES, ids=str)
def test_matches_float64(make, dtype, sizes):
    case = make(*sizes, dtype)
    with ops.use_backend("cpu"):
        assert ops.backend_for(case.operator, *case.inputs) == "cpu"
    assert error_share(case, "cpu") <= 1


def test_any_strides(make, target):
    case = make(2, 71, 19).map(lambda t: t.mT.contiguous().mT)
    assert error_share(case, "cpu", [g[:, :1].expand_as(g) for g in case.random_grads()]) <= 1


@pytest.mark.parametrize("used", [0, 1])
def test_each_state_is_differentiable_alone(used):
    case = conv_lstm_cell_case(2, 70, 19)
    assert (
        error_share(case, "cpu", [g if i == used else None for i, g in enumerate(case.random_grads())]) <= 1
    )


def test_saturated_and_tiny_inputs(make):
    for factor in (1e-4, 1e3):
        case = make(2, 30, 19)
        case.inputs[0] *= factor
        assert error_share(case, "cpu") <= 1


def test_opcheck(make):
    case = make(2, 5, 6)
    arguments = [*case.inputs, *case.options.values(), *[0.3] * (case.operator == "attend")]
    if case.operator == "word_linear":
        arguments[:3] = [arguments[0][:1], arguments[1][None], arguments[2][:1]]
    if case.operator == "conv_lstm_cell":
        arguments[2:] = [torch.cat(arguments[2:])[None]]
    arguments = [t.requires_grad_() if torch.is_tensor(t) and t.is_floating_point() else t for t in arguments]
    report = torch.library.opcheck(getattr(torch.ops.refseg_fast, case.operator).default, (*arguments, "cpu"))
    assert set(report.values()) == {"SUCCESS"}


def test_mutan_checks_the_image_index():
    case = mutan_case(2, 5, 6)
    case.inputs[2][1] = 2
    with pytest.raises(RuntimeError, match="image_index holds 2 for 2 images"):
        case.forward()
