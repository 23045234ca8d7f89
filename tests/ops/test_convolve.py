"""The convolutions against torch's, on any geometry and across the edges of their blocks of work."""

import functools

import pytest
import torch
import torch.nn.functional as F
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from refseg_fast import ops

each_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)


def layer(batch, height, width, inputs, outputs, size, dtype):
    generator = torch.Generator().manual_seed(0)
    shapes = (batch, height, width, inputs), (outputs, size, size, inputs), (outputs,)
    pixels, weight, bias = (torch.randn(shape, generator=generator).to(dtype) for shape in shapes)
    return pixels, weight.float(), bias.float()


def torch_s(pixels, weight, bias, stride=1, dilation=1, upsample=False):
    image, filters = pixels.double().movedim(3, 1), weight.double().movedim(3, 1)
    image = F.interpolate(image, scale_factor=2) if upsample else image
    padding = weight.shape[1] // 2 * dilation
    return F.conv2d(image, filters, bias.double(), stride, padding, dilation).movedim(1, 3)


def assert_near(found, expected, dtype):
    for ours, truth in zip(found, expected, strict=True):
        assert ours.shape == truth.shape
        assert (ours - truth).abs().max() <= (2e-5 if dtype == torch.float32 else 8e-3) * truth.abs().max()


def check(sizes, dtype, **options):
    pixels, weight, bias = layer(*sizes, dtype)
    has_pixel_gradient = options.get("stride", 1) == 1 and weight.shape[1] <= 3
    leaves = [t.requires_grad_() for t in (pixels, weight, bias)[not has_pixel_gradient :]]
    with ops.use_backend("cpu"):
        found = ops.convolve(pixels, weight, bias, **options)
    assert type(found.grad_fn).__name__ == "ConvolveBackward"
    # Not centred: a bias's gradient is their sum, which must not cancel to less than its own rounding.
    expected, grad = torch_s(pixels, weight, bias, **options), torch.randn_like(found) + 0.25
    assert_near(
        [found, *torch.autograd.grad(found, leaves, grad)],
        [expected, *torch.autograd.grad(expected, leaves, grad.double())],
        dtype,
    )


@each_dtype
@settings(max_examples=40, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(
    sizes=st.tuples(
        st.integers(1, 3),
        *[st.integers(1, 21)] * 2,
        *[st.sampled_from([1, 3, 8, 17, 32, 70])] * 2,
        st.sampled_from([1, 3, 3, 5, 7]),
    ),
    stride=st.sampled_from([1, 1, 2, 3]),
    dilation=st.sampled_from([1, 1, 2, 5]),
)
@example(sizes=(1, 17, 18, 17, 3, 3), stride=1, dilation=4)
def test_any_geometry(cpu_target, dtype, sizes, stride, dilation):
    check(sizes, dtype, stride=stride, dilation=dilation)


@each_dtype
@pytest.mark.parametrize(
    ("sizes", "stride"),
    [
        ((1, 16, 15, 141, 133, 3), 1),  # Several passes, and several blocks of the weight's gradient.
        ((2, 45, 43, 9, 9, 3), 1),  # Several tasks of tiles.
        ((1, 7, 1, 1101, 1030, 1), 1),
        ((1, 1500, 1, 34, 40, 1), 1),
        ((1, 9, 9, 123, 20, 3), 2),  # A pass ends in the middle of a tap.
    ],
    ids=str,
)
def test_work_that_is_cut_into_blocks(cpu_target, dtype, sizes, stride):
    check(sizes, dtype, stride=stride)


@each_dtype
@pytest.mark.parametrize("sizes", [(1, 1, 1, 3, 2), (2, 7, 4, 17, 70), (1, 20, 21, 141, 9)], ids=str)
def test_upsampling(cpu_target, dtype, sizes):
    check((*sizes, 3), dtype, upsample=True)


@each_dtype
@pytest.mark.parametrize("size", [1, 3])
def test_a_sample_is_the_same_in_any_batch_and_on_any_threads(cpu_target, dtype, size, request):
    pixels, weight, bias = layer(5, 17, 16, 40, 130, size, dtype)
    pixels[1] = torch.nan
    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    with ops.use_backend("cpu"):
        torch.set_num_threads(1)
        alone = ops.convolve(pixels[2:3], weight, bias)
        torch.set_num_threads(3)
        together = ops.convolve(pixels, weight, bias)
        check((5, 17, 16, 40, 130, size), dtype)
    assert torch.equal(alone[0], together[2])
    assert together[1].isnan().all()


@pytest.mark.parametrize("shortcut_last", [False, True])
@pytest.mark.parametrize("stride", [1, 2])
def test_the_frozen_form_is_torch_s_layers(cpu_target, stride, shortcut_last):
    pixels, weight, bias = layer(2, 9, 11, 19, 21, 3, torch.float32)
    mean, variance, gain = torch.rand(3, 21) + 0.5
    convolved = torch_s(pixels, weight, torch.zeros(21), stride).float()
    normed = F.batch_norm(convolved.movedim(3, 1), mean, variance, gain, bias, eps=0.1).movedim(1, 3)
    shortcut = torch.randn_like(normed)
    expected = F.leaky_relu(normed, 0.2) + shortcut if shortcut_last else F.leaky_relu(normed + shortcut, 0.2)
    options = {"stride": stride, "eps": 0.1, "slope": 0.2, "shortcut_last": shortcut_last}
    with ops.use_backend("cpu"):
        found = ops.frozen_convolve(pixels, weight, mean, variance, gain, bias, shortcut, **options)
    assert_near([found], [expected], torch.float32)


@pytest.mark.parametrize(("size", "stride"), [(3, 2), (5, 1)])
def test_other_pixel_gradients_come_from_the_formula(size, stride):
    pixels, weight, bias = layer(1, 6, 7, 3, 4, size, torch.float32)
    results = (
        ops.convolve(pixels.requires_grad_(), weight, bias, stride=stride),
        torch_s(pixels, weight, bias, stride),
    )
    assert_near(*(torch.autograd.grad(result.sum(), pixels) for result in results), torch.float32)


@pytest.mark.parametrize("shape", [(4, 2, 2, 3), (4, 3, 1, 3), (4, 3, 3, 5), (4, 3)])
def test_a_weight_that_does_not_fit_is_refused(shape):
    with pytest.raises(ValueError, match="with an odd K"):
        ops.convolve(torch.ones(1, 5, 5, 3), torch.ones(shape))
