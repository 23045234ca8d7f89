"""The drop-in modules against their literal forms, forward and backward, at the papers' sizes."""

import functools

import pytest
import torch

from benchmarks import measure
from benchmarks.measure import DEVICE, MAIN_DTYPE
from benchmarks.peers import compiled_peer, eager_peer
from refseg_fast import devices, nn, ops

SCALE = 4 if DEVICE.type == "cuda" else 1


def _features(*shape):
    tensor = torch.randn(*shape, device=DEVICE, dtype=MAIN_DTYPE)
    return (
        tensor.contiguous(memory_format=torch.channels_last) if len(shape) == 4 else tensor
    ).requires_grad_()


def _context(batch, real=False, **options):
    mask = measure.real_word_mask(batch).to(DEVICE) if real else None
    words = mask.shape[1] if real else 20
    parents = (torch.arange(words, device=DEVICE) - 1).repeat(batch, 1)
    inputs = (_features(batch, 1000, 40, 40), _features(batch, words, 1000), parents)
    return nn.LinguisticContext(1000, 1000, **options), inputs, {"word_mask": mask}


# Batch, whether to compile the peer without the flag, target, and from the batch to the module and its call.
MODULES = {
    "LinguisticContext T=20": (8, True, 8, _context),
    "LinguisticContext T=real": (8, True, 8, functools.partial(_context, real=True)),
    "LinguisticContext T=20, one sample": (1, True, 8, _context),
    "LinguisticContext T=20, normalised and projected": (
        2,
        False,
        None,
        functools.partial(_context, normalize=True, out_channels=500),
    ),
    "QueryGeneration T=15": (
        4,
        False,
        None,
        lambda b: (nn.QueryGeneration(256, 26), (_features(b, 256, 26, 26), _features(b, 15, 256)), {}),
    ),
    "MutanFusion": (
        1,
        False,
        None,
        lambda b: (nn.MutanFusion(1008, 1000, 1000), (_features(b, 1008, 40, 40), _features(b, 1000)), {}),
    ),
    "DualPathFusion": (
        1,
        False,
        None,
        lambda b: (nn.DualPathFusion(500), ([_features(b, 500, 40, 40) for _ in range(4)],), {}),
    ),
    "MaskDecoder": (2, False, None, lambda b: (nn.MaskDecoder(16), (_features(b, 16, 26, 26),), {})),
}


@pytest.mark.parametrize("name", MODULES)
def test_module(compare, request, name):
    batch, compiled, target, build = MODULES[name]
    batch *= SCALE if batch > 1 else 1
    torch.manual_seed(0)
    module, inputs, options = build(batch)
    module.to(DEVICE, memory_format=torch.channels_last)
    leaves = [t for t in torch.utils._pytree.tree_leaves(inputs) if t.requires_grad] + list(
        module.parameters()
    )
    grads = {}

    def run(form, backend=None):
        with ops.use_backend(backend), devices.autocast(DEVICE, measure.dtype_name(MAIN_DTYPE)):
            output = form(*inputs, **options)
        if output.dtype not in grads:
            grads[output.dtype] = torch.empty_like(output).copy_(
                torch.randn(output.shape, generator=torch.Generator().manual_seed(0))
            )
        return output, *torch.autograd.grad(output, leaves, grads[output.dtype])

    forms = {"ours": (module,), "algebra": (module, "torch"), "eager": (eager_peer(module),)}
    if compiled or request.config.getoption("--compiled-models"):
        forms["compiled"] = (compiled_peer(module),)
    sides = {side: functools.partial(run, *form) for side, form in forms.items()}
    expected = sides["eager"]()[:2]
    for side in sides.values():
        output, gradient = side()[:2]
        measure.assert_agree([output], expected[:1], MAIN_DTYPE)
        # Rounding may put a single activation on the other side of its kink, which moves the gradient by 1%.
        measure.assert_agree([gradient], expected[1:], MAIN_DTYPE, float32_tolerance=2e-2)
    compare(
        f"Modules, forward + backward, {measure.dtype_name(MAIN_DTYPE)}",
        f"{name.removesuffix(', one sample')} B={batch}",
        sides,
        rounds=7,
        target=target,
        memory=[measure.peak_bytes(sides[side]) for side in ("ours", "eager")],
        headline=name == "LinguisticContext T=20" and "LinguisticContext, 20 words",
    )
