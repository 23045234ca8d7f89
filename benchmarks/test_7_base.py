"""The base preset with random weights, against the reference on transformers' own encoders."""

import copy
import functools
import itertools

import pytest
import torch

from benchmarks import measure
from benchmarks.measure import DEVICE
from benchmarks.peers import compiled_peer, eager_peer
from benchmarks.photos import photo
from refseg_fast import devices
from refseg_fast.inference.logits import coarse_logits, image_features, logits_from
from refseg_fast.models import Expressions
from refseg_fast.training.objective import build_optimizer, summed_loss
from refseg_fast.training.recipe import Recipe

pytest.importorskip("transformers")
from tests.base_standin import base_model

SECTION = "The base preset"
MODELS = pytest.mark.parametrize("name", ["vlt", "lscm"])


def _model(name):
    torch.manual_seed(0)
    return base_model(name).to(DEVICE, memory_format=torch.channels_last)


def _inputs(images, count):
    picture = torch.from_numpy(photo(448, 448, seed=0)).permute(2, 0, 1)
    real = measure.real_word_mask(count)
    tokens, parents = (
        torch.randint(2, 1000, real.shape) * real,
        torch.arange(real.shape[1]).repeat(count, 1) - 1,
    )
    inputs = picture.expand(images, -1, -1, -1), tokens, parents, torch.arange(count) * images // count
    return [tensor.to(DEVICE) for tensor in inputs]


def _peers(request, model):
    peers = {"eager": eager_peer(model)}
    return peers | (
        {"compiled": compiled_peer(model)} if request.config.getoption("--compiled-models") else {}
    )


def _with_encoders_in(model, dtype):
    """A copy whose frozen layers need no cast at each call."""
    copied = copy.deepcopy(model)
    for layer in copied.modules():
        if isinstance(layer, torch.nn.Linear) and not layer.weight.requires_grad:
            layer.to(dtype)
    return copied


@torch.no_grad()
def _keep_features(peer, images, tokens=None):
    """The peer's frozen encoders then answer from memory, as a user would arrange."""
    backbone, text = peer.backbone, peer.text
    kept = {"levels": backbone.network, "embeddings": backbone.aligned}
    results = {}
    hooks = [
        part.register_forward_hook(lambda _, __, out, n=n: results.update({n: out}))
        for n, part in kept.items()
    ]
    backbone(images), backbone.embeddings(images)
    for hook, (name, part) in zip(hooks, kept.items(), strict=True):
        hook.remove()
        part.forward = lambda _, name=name: results[name]
    # Nor is the image normalised and resized for them.
    backbone.side = None
    if tokens is not None:
        states = text.states(tokens, tokens != 0)
        text.states = lambda *_: states


@MODELS
def test_a_step_on_cached_features(compare, request, name):
    if DEVICE.type == "cuda":
        pytest.skip("a GPU runs the encoders at every step, as in test_3_models.py")
    model, (images, *expressions) = _model(name).train(), _inputs(12, 32)
    recipe, precision = Recipe(**model.preset("base")["recipe"]), devices.fastest_precision(DEVICE)
    masks, optimizer = torch.randint(2, (32, 112, 112)) * 255.0, build_optimizer(model, recipe)
    for group in optimizer.param_groups:
        group["lr"] = 0  # The whole update is computed, and every side keeps the same weights.
    forms = {side: (peer, images[:, :, :1, :1]) for side, peer in _peers(request, model).items()}
    with torch.no_grad(), devices.autocast(DEVICE, precision):
        forms["ours"] = model, model.eval().backbone(images)
        model.train()
        for side in forms.keys() - {"ours"}:
            _keep_features(forms[side][0], images, expressions[0])

    def step(form, features):
        optimizer.zero_grad()
        with devices.autocast(DEVICE, precision):
            logits = form(features, *expressions, stride=recipe.loss_stride)
        loss = summed_loss(logits, masks, recipe, presence=True)
        loss.backward()
        optimizer.step()
        return loss.detach()

    sides = {side: functools.partial(step, *form) for side, form in forms.items()}
    for side in sides.values():
        # The sides' dropout differs, so their losses agree only roughly.
        measure.assert_agree([side()], [sides["eager"]()], torch.bfloat16)
    compare(
        SECTION, f"{name.upper()} base, a step on cached features, {precision}, E=32 on I=12", sides, rounds=7
    )


@pytest.mark.parametrize("work", ["a new photo and phrase", "a further phrase"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=measure.dtype_name)
@MODELS
def test_prediction(compare, request, name, dtype, work):
    """From a resized photo and tokens to logits. Every call has a phrase that no side has seen."""
    model, precision, (image, tokens, *rest) = _model(name).eval(), measure.dtype_name(dtype), _inputs(1, 1)
    peers, features = (
        _peers(request, _with_encoders_in(model, dtype)),
        image_features(model, image, precision),
    )
    is_further = work == "a further phrase"
    if is_further:
        with devices.autocast(DEVICE, precision):
            for peer in peers.values():
                _keep_features(peer, image)

    def ours(words):
        if is_further:
            return logits_from(model, features, Expressions(words, *rest), precision=precision)
        return coarse_logits(model, image, Expressions(words, *rest), precision=precision)

    @torch.no_grad()
    def theirs(peer, words):
        with devices.autocast(DEVICE, precision):
            return peer(image[:, :, :1, :1] if is_further else image, words, *rest, stride=4)[:, 0]

    def with_new_phrases(function):
        counter = itertools.count()
        return lambda: function(tokens + next(counter)).cpu()

    functions = {"ours": ours} | {side: functools.partial(theirs, peer) for side, peer in peers.items()}
    for function in functions.values():
        measure.assert_agree([function(tokens - 1)], [functions["eager"](tokens - 1)], dtype)
    sides = {side: with_new_phrases(function) for side, function in functions.items()}
    compare(SECTION, f"{name.upper()} base, {work}, {precision}", sides, rounds=7)
