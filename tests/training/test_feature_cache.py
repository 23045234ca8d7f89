"""The cache saves work and changes no result."""

import functools
import json
import shutil
import types

import numpy as np
import pytest
import safetensors.torch
import torch
from PIL import Image
from torch import nn

from examples.own_model import PixelMatch
from refseg_fast import training
from refseg_fast.checkpoints import read_description
from refseg_fast.data import feature_store
from refseg_fast.data.batches import ScoringBatches, TrainingBatches
from refseg_fast.data.cache import StoredScene
from refseg_fast.data.datasets import DataConfig, open_split
from refseg_fast.data.feature_store import FeatureStore
from refseg_fast.data.images import place
from refseg_fast.data.sampling import Group, MicroBatch, TrainingPlan
from refseg_fast.encoders import FeaturePyramid
from refseg_fast.errors import InputError
from refseg_fast.inference.logits import coarse_logits
from refseg_fast.models import build_model
from refseg_fast.text.tokenizer import Tokenizer
from refseg_fast.text.vocabulary import WordVocabulary
from refseg_fast.training import run as training_run
from refseg_fast.training import step
from refseg_fast.training.feature_cache import FeatureCache, open_feature_caches
from tests.datasets import write_json_lines
from tests.launch import finish, forget_precision, parse_config, torchrun, train

FROZEN = ["--preset", "tiny", "--backbone.frozen", "true", "--backbone.dropout", 0.2]
SHORT = ["--recipe.batch_size", 8, "--recipe.min_steps", 8, "--recipe.validations", 2]
VIEWS = ["--recipe.augment", "true", "--recipe.views", 2]


@pytest.fixture(autouse=True)
def features(tmp_path, monkeypatch):
    monkeypatch.setenv("REFSEG_FAST_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(feature_store, "RESERVED_BYTES", 0)
    monkeypatch.setattr(training_run, "draw_samples", lambda *_: None)
    return tmp_path / "cache" / "features"


@pytest.fixture
def decoded(monkeypatch):
    """The names of the images that are decoded."""
    names, image = [], StoredScene.image
    monkeypatch.setattr(StoredScene, "image", lambda scene: (names.append(scene.name), image(scene))[1])
    return names


def files(folder):
    return sorted(folder.glob("*.features"))


def state(run):
    return safetensors.torch.load_file(run / "state.safetensors")


def assert_near(run, other):
    """Adam magnifies the rounding of a single small gradient, so the weights are compared as a whole."""
    found, expected = (
        torch.cat([t.flatten().float() for name, t in sorted(state(r).items()) if name.startswith("model.")])
        for r in (run, other)
    )
    assert (found - expected).norm() < 1e-4 * expected.norm()


@pytest.mark.parametrize("options", [[], [*VIEWS, "--model", "lscm", "--lscm.context", "false"]])
def test_a_cached_run_is_the_uncached_one(tmp_path, own_data, features, decoded, capsys, options):
    flags = ["--data", own_data, *FROZEN, *SHORT, *options, "--precision", "float32", "--accumulate", 2]
    train(*flags, "--out", tmp_path / "off", "--feature_cache_gb", 0)
    assert not features.exists() and "Cache" not in capsys.readouterr().err
    decoded.clear()
    train(*flags, "--out", tmp_path / "cold")
    assert f"Cache     {features}: " in capsys.readouterr().err
    # An image that two passes of one step share is decoded for both.
    assert len(files(features)) == (11 if options else 6) and len(decoded) < 1.5 * len(files(features))
    assert_near(tmp_path / "cold", tmp_path / "off")
    decoded.clear()
    train(*flags, "--out", tmp_path / "warm", "--recipe.learning_rate", 0.001)
    assert not decoded


def test_resuming_is_exact_whatever_the_cache_holds(tmp_path, own_data, features):
    def damage():
        for number, file in enumerate(files(features)[::2]):
            content = file.read_bytes()
            file.write_bytes(content[: len(content) // 2] if number % 2 else content[::-1])

    flags = ["--data", own_data, *FROZEN, *SHORT, *VIEWS, "--precision", "float32"]
    train(*flags, "--out", tmp_path / "whole")
    size = files(features)[0].stat().st_size
    train(*flags, "--out", tmp_path / "broken", "--max_steps", 2)
    for last, accident, options in [
        (4, damage, ["--workers", 1]),
        (6, lambda: shutil.rmtree(features), ["--workers", 0]),
        (8, lambda: None, ["--feature_cache_gb", 2.5 * size / 1e9]),
    ]:
        accident()
        train("--resume", "--out", tmp_path / "broken", "--max_steps", last, *options)
    assert 0 < sum(file.stat().st_size for file in files(features)) <= 2.5 * size
    torch.testing.assert_close(state(tmp_path / "broken"), state(tmp_path / "whole"), rtol=0, atol=0)


def test_processes_share_the_features(tmp_path, own_data, features, decoded):
    flags = ["--data", own_data, *FROZEN, *SHORT, *VIEWS, "--precision", "float32"]
    _, messages = finish(
        torchrun(2, "-m", "refseg_fast.train", *flags, "--device=cpu", "--out", tmp_path / "two")
    )
    if "free some of that disk" in messages:
        pytest.skip("the disk has no room for a cache")
    assert "no longer cached" not in messages
    train(*flags, "--out", tmp_path / "one")
    assert len(files(features)) == 11 and not decoded


def test_a_cached_step_is_one_graph(tmp_path, own_data, monkeypatch, pretended_graphs):
    flags = ["--data", own_data, *FROZEN, *SHORT, "--recipe.expressions_per_image", 1]
    train(*flags, "--out", tmp_path / "eager")
    steps, construct = [], step.TrainingStep.__init__

    def capture(function, inputs):
        """As a real capture, it takes no step."""
        targets, result = [torch.empty_like(tensor) for tensor in inputs], torch.zeros(())
        return types.SimpleNamespace(replay=lambda: result.copy_(function(*targets))), targets, result

    def replaying(self, *arguments):
        construct(self, *arguments)
        self.replayed = pretended_graphs(self._optimize)
        self.replayed._capture = functools.partial(capture, self._optimize)
        steps.append(self)

    monkeypatch.setattr(step.TrainingStep, "__init__", replaying)
    train(*flags, "--out", tmp_path / "replayed")
    assert steps[0].features and steps[0].replayed.graphs
    torch.testing.assert_close(state(tmp_path / "replayed"), state(tmp_path / "eager"), rtol=0, atol=0)


class Drifting(PixelMatch):
    """Changes its frozen backbone at each step, in a way that torch does not count."""

    def image_stage(self, pyramid):
        if self.training:
            next(self.backbone.parameters()).data.mul_(1.1)
        return super().image_stage(pyramid)


@pytest.mark.parametrize("model", [PixelMatch, Drifting])
def test_a_model_of_the_user_s(tmp_path, own_data, features, capsys, model):
    forget_precision()
    settings = {"model": model, "data": own_data, "preset": "tiny", "device": "cpu", "precision": "float32"}
    settings |= {"backbone": {"frozen": True}, "recipe": {"batch_size": 4, "min_steps": 8, "validations": 1}}
    training.train(**settings, out=tmp_path / "off", feature_cache_gb=0)
    for run in ("cold", "warm"):
        training.train(**settings, out=tmp_path / run)
        assert_near(tmp_path / run, tmp_path / "off")
        assert ("no longer cached" in capsys.readouterr().err) == (model is Drifting)
    assert len(files(features)) == 6 if model is PixelMatch else 0 < len(files(features)) < 5


def setup(data, *flags):
    config = parse_config(["--data", data, *FROZEN, *flags])
    split = open_split(DataConfig(data=str(data)), "train", "rules")
    torch.manual_seed(config.run.seed)
    tokenizer = Tokenizer("rules", WordVocabulary(split.words), 20)
    model = build_model(config.model, len(tokenizer.vocabulary)).train()

    def batch(cache, images=(0,), **options):
        cached = cache.views if cache else None
        batches = TrainingBatches(split, tokenizer, config.model.image_size, cached=cached, **options)
        return batches[MicroBatch([Group(image, [0]) for image in images])]

    def caches():
        return open_feature_caches(config, model, "float32", split, split)

    return types.SimpleNamespace(model=model, split=split, tokenizer=tokenizer, batch=batch, caches=caches)


def first_layer(run, kind=nn.Conv2d):
    return next(layer for layer in run.model.backbone.network.modules() if type(layer) is kind)


def test_whatever_changes_the_features_changes_their_name(own_data, features):
    def name(*flags, precision="float32", change=lambda run: None):
        run = setup(own_data, *flags)
        change(run)
        return FeatureCache(run.model, FeatureStore(features, 0), precision).views.encoder

    def nudge_unseen_weight(run):
        first_layer(run, nn.BatchNorm2d).num_batches_tracked += 1

    names = [
        name(),
        name("--seed", 1),
        name("--image_size", 96),
        name("--backbone.channel_order", "bgr"),
        name("--backbone.std", "[1,1,1]"),
        name(precision="bfloat16"),
        name(change=nudge_unseen_weight),
        name(change=lambda run: setattr(first_layer(run), "padding_mode", "reflect")),
    ]
    assert len(set(names)) == len(names)
    assert name("--backbone.dropout", 0.5, "--vlt.layers", 1) == names[0]


def test_an_image_is_known_by_its_content(tmp_path, features):
    data = write_json_lines(tmp_path)
    run = setup(data)
    cache, _ = run.caches()
    photo = tmp_path / run.split.scene(0).name
    original, before = photo.read_bytes(), run.batch(cache).frames[0].name
    Image.fromarray(255 - np.array(Image.open(photo))).save(photo)
    cache(run.batch(cache).frames)
    assert not files(features)
    changed = setup(data)
    assert before not in [f.name for f in changed.batch(cache, range(changed.split.image_count)).frames]
    photo.write_bytes(original)
    assert setup(data).batch(cache).frames[0].name == before


def test_an_image_s_features_do_not_depend_on_its_batch(own_data, features, monkeypatch):
    """As in a library that rounds by the batch's size."""
    run = setup(own_data)
    network = type(run.model.backbone.network)
    forward = network.forward
    monkeypatch.setattr(network, "forward", lambda self, x: forward(self, x + 1e-5 * len(x)))
    cache, _ = run.caches()
    together = cache(run.batch(cache, range(5)).frames)
    shutil.rmtree(features)
    alone = cache(run.batch(cache, [1]).frames)
    assert all(torch.equal(one[0], all[1]) for one, all in zip(alone.levels, together.levels, strict=True))


class Noise(nn.Module):
    def forward(self, features):
        return features + 1e-3 * torch.rand_like(features)


def adapt(run):
    peft = pytest.importorskip("peft")
    peft.inject_adapter_in_model(peft.LoraConfig(target_modules=["conv"]), run.model.backbone.network)
    run.model.backbone.requires_grad_(False).train()


def read_images(run):
    run.model.coarse_logits = run.model.coarse_logits


CHANGES = {
    "unfrozen": lambda run: first_layer(run).weight.requires_grad_(),
    "in training mode": lambda run: first_layer(run, nn.BatchNorm2d).train(),
    "hooked layer": lambda run: first_layer(run).register_forward_hook(lambda *_: None),
    "hooked backbone": lambda run: run.model.backbone.register_forward_hook(lambda *_: None),
    "hooked model": lambda run: run.model.register_forward_pre_hook(lambda *_: None),
    "parametrised": lambda run: nn.utils.parametrize.register_parametrization(
        first_layer(run), "weight", nn.Identity()
    ).eval(),
    "adapted": adapt,
}
AT_THE_START = {
    "noisy": lambda run: run.model.backbone.network.stages[0].append(Noise().eval()),
    "reads the images": read_images,
}
LATER = {"overwritten": lambda run: first_layer(run).weight.mul_(2)}


@pytest.mark.parametrize("change", CHANGES | AT_THE_START)
def test_a_backbone_that_is_not_fixed_has_no_cache(own_data, capsys, change):
    run = setup(own_data)
    (CHANGES | AT_THE_START)[change](run)
    assert run.caches() == (None, None)
    assert "Cache     none, as" in capsys.readouterr().err


@pytest.mark.parametrize("change", CHANGES | LATER)
def test_a_backbone_that_changes_gets_the_images_again(own_data, change):
    run = setup(own_data)
    cache, _ = run.caches()
    for _ in range(4):
        assert isinstance(cache(run.batch(cache).frames), FeaturePyramid)
    (CHANGES | LATER)[change](run)
    assert torch.equal(cache(run.batch(cache).frames), run.batch(None).images)


def test_a_cached_model_can_be_compiled(own_data):
    run = setup(own_data)
    cache, _ = run.caches()
    cached, plain = run.batch(cache, [0, 1]), run.batch(None, [0, 1])
    compiled = torch.compile(run.model.eval(), backend="eager", dynamic=True)
    found = compiled(cache(cached.frames), *cached.expressions)
    torch.testing.assert_close(found, run.model(plain.images, *plain.expressions))


def test_validation_gets_the_logits_of_the_images(own_data, decoded):
    run = setup(own_data)
    _, cache = run.caches()
    # More expressions than one pass takes.
    planned = MicroBatch([Group(image, [0, 1] * 2) for image in range(5)])
    plain, cached = (ScoringBatches(run.split, run.tokenizer, 64, cached=c) for c in (None, cache.views))
    batch = plain[planned]
    expected = coarse_logits(run.model.eval(), batch.images, batch.expressions)
    for decodes in (5, 0):
        decoded.clear()
        torch.testing.assert_close(cache.coarse_logits(cached[planned]), expected)
        assert len(decoded) == decodes
    assert [s.placement for s in cached[planned].samples] == [place((120, 128), 64)] * 20


def test_views_take_turns_with_their_masks(own_data):
    run = setup(own_data)
    cache, _ = run.caches()
    plan = TrainingPlan(run.split, 99, 8, False, seed=3)
    plain, cached = (
        TrainingBatches(run.split, run.tokenizer, 64, augment=True, views=3, cached=views)
        for views in (None, cache.views)
    )
    seen = []
    for planned in plan.micro_batches(range(7)):
        expected, found = plain[planned], cached[planned]
        assert torch.equal(found.masks, expected.masks)
        seen.append(expected.images[[group.image for group in planned.groups].index(0)].numpy().tobytes())
    assert len(set(seen)) == 3 and seen[:4] == seen[3:]


def test_a_run_from_before_views_keeps_its_augmentation(tmp_path, own_data, features):
    flags = ["--data", own_data, *FROZEN, *SHORT, "--preset", "small", "--backbone.name", "tiny"]
    flags += ["--backbone.weights", "random", "--image_size", 64, "--max_steps", 1]
    assert parse_config(flags).recipe.views
    train(*flags, "--out", tmp_path / "run", "--recipe.views", "null")
    file = tmp_path / "run" / "state.safetensors"
    description = read_description(file)
    del description["state"]["config"]["recipe"]["views"], description["state"]["config"]["feature_cache_gb"]
    safetensors.torch.save_file(state(file.parent), file, {"refseg_fast": json.dumps(description)})
    assert parse_config(["--resume", "--out", file.parent]).recipe.views is None
    assert not features.exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--feature_cache_gb", -1], "feature_cache_gb must be at least 0"),
        (["--feature_cache_gb", ".inf"], "feature_cache_gb must be at least 0"),
        (["--feature_cache_gb", 1], "does nothing with backbone.frozen false"),
        (["--preset", "small", "--feature_cache_gb", 1, "--recipe.views", "null"], "no view comes twice"),
        (["--preset", "small", "--recipe.views", 0], "recipe.views must be at least 1"),
        (["--recipe.views", 2], "does nothing with recipe.augment false"),
    ],
)
def test_bad_settings(flags, message):
    with pytest.raises(InputError, match=message):
        parse_config(flags)
