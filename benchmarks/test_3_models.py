"""Whole models with random weights, against the reference, which runs its backbone once for each image."""

import functools

import pytest
import torch
import torch.nn.functional as F

from benchmarks import measure
from benchmarks.measure import DEVICE, MAIN_DTYPE, OTHER_DTYPE
from benchmarks.peers import compiled_peer, eager_peer
from refseg_fast import devices, ops
from refseg_fast.graphs import Replayed
from refseg_fast.inference.replay import RepeatedLogits
from refseg_fast.models import Expressions, build_model, model_preset
from refseg_fast.training.objective import build_optimizer, summed_loss
from refseg_fast.training.recipe import Recipe
from tests.base_standin import base_model

pytest.importorskip("timm")

ON_GPU = DEVICE.type == "cuda"
MODELS = ("vlt", "lscm")
# A GPU's targets leave out "graphed", the compiled reference captured whole in a CUDA graph.
GPU_PEERS = {"against": ["eager", "compiled"]} if ON_GPU else {}
# Model, preset, images and expressions in a pass, passes, precision and target.
if ON_GPU:
    STEPS = [
        ("vlt", "paper", 32, 32, 4, MAIN_DTYPE, 2),
        ("lscm", "paper", 1, 1, 1, MAIN_DTYPE, 2),
        *((name, "small", 12, 32, 1, MAIN_DTYPE, 3) for name in MODELS),
        *((name, "base", 12, 32, 1, MAIN_DTYPE, None) for name in MODELS),
        *((name, "paper", 4, 28, 1, MAIN_DTYPE, None) for name in MODELS),
    ]
else:
    STEPS = [
        ("vlt", "paper", 8, 8, 1, MAIN_DTYPE, 2),
        ("lscm", "paper", 1, 1, 1, MAIN_DTYPE, 1.5),
        ("vlt", "paper", 1, 7, 1, MAIN_DTYPE, 2.5),
        ("lscm", "paper", 1, 7, 1, MAIN_DTYPE, 4),
        ("vlt", "paper", 8, 8, 1, OTHER_DTYPE, None),
        ("lscm", "paper", 1, 1, 1, OTHER_DTYPE, None),
    ]


def _model(name, preset):
    torch.manual_seed(0)
    if preset == "base":
        pytest.importorskip("transformers")
    model = base_model(name) if preset == "base" else build_model(model_preset(name, preset), 1000)
    return model.to(DEVICE, memory_format=torch.channels_last)


def _batch(model, images, expressions):
    """Our inputs, which on a GPU are padded to the word limit; the peers', to the longest; and the masks."""
    side, real = model.config.image_size, measure.real_word_mask(expressions)
    pictures = torch.randint(256, (images, side, side, 3), dtype=torch.uint8).permute(0, 3, 1, 2)
    tokens, parents = (
        torch.randint(2, 1000, real.shape) * real,
        torch.arange(real.shape[1]).repeat(expressions, 1) - 1,
    )
    image_index = torch.arange(expressions) * images // expressions
    padding = (0, model.config.text.max_words - real.shape[1] if ON_GPU else 0)
    ours = [pictures, F.pad(tokens, padding), F.pad(parents, padding, value=-1), image_index]
    masks = torch.randint(2, (expressions, side, side), dtype=torch.uint8) * 255
    return ours, [pictures, tokens, parents, *([] if images == expressions else [image_index])], masks


def _on_device(tensors):
    return [tensor.to(DEVICE) for tensor in tensors]


def _wants_compiled(request):
    return request.config.getoption("--compiled-models", False)


def _captured(function, work):
    replayed = Replayed(function, DEVICE, work)

    def call(*inputs):
        result = replayed(*inputs)
        assert not replayed.gave_up
        return result

    return call


@pytest.mark.parametrize(("name", "preset", "images", "count", "passes", "dtype", "target"), STEPS, ids=str)
def test_training_step(compare, request, name, preset, images, count, passes, dtype, target):
    model = _model(name, preset).train()
    recipe = Recipe(**model.preset(preset)["recipe"])
    ours, theirs, masks = _batch(model, images, count)
    ours, theirs, masks = _on_device(ours), _on_device(theirs), masks.to(DEVICE)
    optimizer = build_optimizer(model, recipe)
    for group in optimizer.param_groups:
        group["lr"] = 0  # The whole update is computed, and every side keeps the same weights.

    def loss_of(form, inputs, backend=None):
        with ops.use_backend(backend), devices.autocast(DEVICE, measure.dtype_name(dtype)):
            logits = form(*inputs, stride=recipe.loss_stride)
        return summed_loss(logits, masks, recipe, presence=model.config.additions.presence)

    def step(form, inputs, backend=None):
        optimizer.zero_grad()
        for _ in range(passes):
            loss = loss_of(form, inputs, backend)
            loss.backward()
        if recipe.clip_norm:
            torch.nn.utils.clip_grad_norm_(model.parameters(), recipe.clip_norm)
        for group in optimizer.param_groups:
            group["capturable"] = ON_GPU and torch.cuda.is_current_stream_capturing()
        optimizer.step()
        return loss.detach()

    forms = {"ours": (model, ours), "eager": (eager_peer(model), theirs)}
    memory = [
        measure.activation_bytes(functools.partial(loss_of, *form), model)[1] for form in forms.values()
    ]
    if dtype == MAIN_DTYPE and ((ON_GPU and target) or images == count):
        forms["algebra"] = (model, ours, "torch")
    if _wants_compiled(request):
        forms["compiled"] = (compiled_peer(model), theirs)
    sides = {side: functools.partial(step, *form) for side, form in forms.items()}
    if ON_GPU:
        sides["ours, no graph"] = sides["ours"]
        captured = {"ours": "ours", "algebra": "algebra", "graphed": "compiled" if target else None}
        sides |= {side: _captured(sides[of], side) for side, of in captured.items() if of in sides}
    expected = sides["eager"]()
    for side in sides.values():
        for _ in range(3 if ON_GPU else 1):
            # The sides' dropout differs, so their losses agree only roughly.
            measure.assert_agree([side()], [expected], torch.bfloat16)
    work = f"{name.upper()} {preset} training step, E={count * passes} on I={images * passes}"
    section = f"Models (MB of activations), {measure.dtype_name(dtype)}"
    details = {"target": target, "headline": dtype == MAIN_DTYPE and work}
    compare(
        section,
        work,
        sides,
        rounds=9 if ON_GPU else 7 if images == count else 5,
        memory=memory,
        **details,
        **GPU_PEERS,
    )


@pytest.mark.parametrize("count", [1] if ON_GPU else [1, 7])
@pytest.mark.parametrize("name", MODELS)
def test_one_photo(compare, request, name, count):
    """From a resized photo and tokens on the host, to logits on the host."""
    # Our 1×1 convolutions get TF32 on a GPU, so the reference's linear layers must get it too.
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    torch.set_float32_matmul_precision("high" if ON_GPU else "highest")
    model = _model(name, "paper").eval()
    ours, theirs, _ = _batch(model, 1, count)

    @torch.no_grad()
    def predict(form, *inputs, backend=None):
        with ops.use_backend(backend):
            # At the stride of the model's own grid, nothing is upsampled.
            return form(*_on_device(inputs), stride=model.config.head.stride // (4 if name == "vlt" else 1))[
                :, 0
            ]

    sides = {
        "ours": functools.partial(predict, model, *ours),
        "algebra": functools.partial(predict, model, *ours, backend="torch"),
        "eager": functools.partial(predict, eager_peer(model), *theirs),
    }
    if _wants_compiled(request):
        compiled = functools.partial(predict, compiled_peer(model))
        sides["compiled"] = functools.partial(compiled, *theirs)
        if ON_GPU:
            sides["graphed"] = functools.partial(_captured(compiled, "graphed"), *theirs)
    if ON_GPU:
        sides["ours, no graph"] = sides["ours"]
        sides["ours"] = functools.partial(RepeatedLogits(model), ours[0], Expressions(*ours[1:]))
    sides = {side: lambda run=run: run().cpu() for side, run in sides.items()}
    expected = sides["eager"]()
    for side in sides.values():
        for _ in range(3 if ON_GPU else 1):
            measure.assert_agree([side()], [expected], torch.float32)
    work = f"{name.upper()} paper, one photo and {count} phrase{'s' if count > 1 else ''}"
    details = {"target": 3 if ON_GPU else None, "headline": work}
    compare("Models in prediction, float32", work, sides, rounds=9 if ON_GPU else 7, **details, **GPU_PEERS)
