"""The paper presets, with random weights, against the eager reference that takes one image per expression."""

import functools

import pytest
import torch

from benchmarks import measure
from benchmarks.measure import DEVICE, MAIN_DTYPE, OTHER_DTYPE
from refseg_fast import devices, ops
from refseg_fast.models import build_model, model_preset
from refseg_fast.reference import twin
from refseg_fast.training.objective import build_optimizer, summed_loss
from refseg_fast.training.resolve import resolve_config

pytest.importorskip("timm")

# Training or not, expressions per image, precision, and the targets for speed and for activation memory.
ROWS = [
    (False, 7, MAIN_DTYPE, 4, None),
    (False, 1, MAIN_DTYPE, None, None),
    (True, 7, MAIN_DTYPE, 3, 0.5),
    (True, 1, MAIN_DTYPE, 1.3, 0.7),
    (True, 1, OTHER_DTYPE, None, None),
]


@functools.lru_cache(1)
def _model(name):
    torch.manual_seed(0)
    return build_model(model_preset(name, "paper"), 1000).to(DEVICE, memory_format=torch.channels_last)


def _batch(name, training, per_image):
    # At one expression per image, a training pass is as the recipe runs it: LSCM's batch is 1.
    images = 1 if DEVICE.type == "cpu" else 4
    if training and per_image == 1:
        images = 1 if name == "lscm" else 8 if DEVICE.type == "cpu" else 32
    side, mask = _model(name).config.image_size, measure.real_word_mask(images * per_image)
    pictures = torch.randint(256, (images, side, side, 3), dtype=torch.uint8).permute(0, 3, 1, 2)
    tokens, parents = (
        torch.randint(2, 1000, mask.shape) * mask,
        (torch.arange(mask.shape[1]) - 1).repeat(len(mask), 1),
    )
    masks = torch.randint(2, (len(mask), side, side), dtype=torch.uint8) * 255
    return [
        t.to(DEVICE)
        for t in (pictures, tokens, parents, torch.arange(images).repeat_interleave(per_image), masks)
    ]


@pytest.mark.parametrize(("training", "per_image", "dtype", "target", "memory_target"), ROWS, ids=str)
@pytest.mark.parametrize("name", ["vlt", "lscm"])
def test_model(compare, request, name, training, per_image, dtype, target, memory_target):
    model, recipe = _model(name).train(training), resolve_config({"model": name, "preset": "paper"}).recipe
    *inputs, masks = _batch(name, training, per_image)
    optimizer = build_optimizer(model, recipe)
    for group in optimizer.param_groups:
        group["lr"] = 0  # The whole update is computed, and every side keeps the same weights.

    def forward(form, backend=None):
        with (
            ops.use_backend(backend),
            devices.autocast(DEVICE, measure.dtype_name(dtype)),
            torch.set_grad_enabled(training),
        ):
            logits = form(*inputs)
        return summed_loss(logits, masks, recipe) if training else logits

    def finish(result):
        if training:
            result.backward()
            optimizer.step()
            optimizer.zero_grad()
        return result.detach()

    forms = {"ours": (model,), "eager": (twin(model),)}
    if per_image == 1 and dtype == MAIN_DTYPE:
        forms["algebra"] = (model, "torch")
    if target and request.config.getoption("--compiled-models", False):
        torch._dynamo.reset()
        forms["compiled"] = (torch.compile(twin(model), dynamic=False),)
    results, memory = {}, {}
    for side, form in forms.items():
        result, memory[side] = measure.activation_bytes(functools.partial(forward, *form), model)
        results[side] = finish(result)
        # In training the sides' dropout differs, and their losses are compared.
        measure.assert_agree([results[side]], [results["ours"]], torch.bfloat16 if training else dtype)
    sides = {side: lambda form=form: finish(forward(*form)) for side, form in forms.items()}
    work = f"{name.upper()} {'training step' if training else 'evaluation'}, {per_image} per image"
    details = (
        {"memory": [memory["ours"], memory["eager"]], "memory_target": memory_target} if training else {}
    )
    section = f"Paper models (MB of activations), {measure.dtype_name(dtype)}"
    compare(
        section,
        f"{work}, E={len(masks)}",
        sides,
        rounds=3,
        target=target,
        against=["eager"],
        headline=target and work,
        **details,
    )
