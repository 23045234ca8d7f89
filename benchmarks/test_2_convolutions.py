"""`ops.convolve` against oneDNN in channels last, on the models' layers and on others."""

import functools

import pytest
import torch
import torch.nn.functional as F

from benchmarks import measure
from refseg_fast import devices, ops

pytestmark = pytest.mark.skipif(measure.DEVICE.type == "cuda", reason="a GPU's convolutions are cuDNN's")

# Batch, side, input and output channels, filter size and dilation.
LAYERS = [(8, 26, 256, 256, 3, 1), (1, 40, 500, 2000, 1, 1), (3, 57, 96, 160, 3, 2), (1, 7, 640, 640, 3, 1)]


@pytest.mark.parametrize("layer", LAYERS, ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=measure.dtype_name)
def test_convolution(compare, request, layer, dtype):
    batch, side, inputs, outputs, size, dilation = layer
    torch.manual_seed(0)
    pixels = torch.randn(batch, side, side, inputs, dtype=dtype, requires_grad=True)
    weight = torch.randn(outputs, size, size, inputs, requires_grad=True)
    grad = torch.randn(batch, side, side, outputs, dtype=dtype)

    def eager(pixels, weight):
        image, filters = pixels.movedim(3, 1), weight.movedim(3, 1)
        return F.conv2d(image, filters, padding=size // 2 * dilation, dilation=dilation).movedim(1, 3)

    def run(form):
        with devices.autocast(measure.DEVICE, measure.dtype_name(dtype)):
            result = form(pixels, weight)
        return result, *torch.autograd.grad(result, [pixels, weight], grad)

    forms = {"ours": functools.partial(ops.convolve, dilation=dilation), "eager": eager}
    if request.config.getoption("--compiled-models"):
        torch.compiler.reset()
        forms["compiled"] = torch.compile(eager, dynamic=False)
    sides = {name: functools.partial(run, form) for name, form in forms.items()}
    for function in sides.values():
        measure.assert_agree(function(), sides["eager"](), dtype, float32_tolerance=1e-5)
    work = f"{size}×{size}, {inputs}→{outputs} on {side}², B={batch}, dilation {dilation}"
    compare(f"Convolutions, forward + backward, {measure.dtype_name(dtype)}", work, sides, rounds=9)
