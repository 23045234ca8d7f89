"""CUDA graphs change no result, follow the model, and give way when they cannot be captured."""

import copy

import numpy as np
import pytest
import safetensors.torch
import torch

import refseg_fast
from refseg_fast.checkpoints import load_checkpoint
from refseg_fast.data import shapes
from refseg_fast.graphs import MOST_SHAPES, Replayed
from refseg_fast.models import build_model, model_preset
from refseg_fast.reference import twin
from refseg_fast.scoring.evaluation import score_model
from tests.launch import train

CUDA = torch.device("cuda")


@pytest.fixture
def captures(monkeypatch):
    """Every `Replayed` that is made."""
    made, construct = [], Replayed.__init__
    monkeypatch.setattr(
        Replayed, "__init__", lambda self, *given: (made.append(self), construct(self, *given))[1]
    )
    return made


def test_shapes_are_bounded_and_every_result_is_right():
    replayed = Replayed(lambda values: values * 2, CUDA, "this")
    results = [(values := torch.rand(size), replayed(values)) for _ in range(3) for size in range(1, 12)]
    assert len(replayed.graphs) == MOST_SHAPES
    assert all(torch.equal(found.cpu(), values * 2) for values, found in results)


def test_a_capture_that_fails_falls_back_with_one_line(capsys):
    replayed = Replayed(
        lambda values: values * values.sum().item() + 0 * torch.rand_like(values), CUDA, "this"
    )
    assert [replayed(torch.ones(3)).tolist() for _ in range(4)] == [[3, 3, 3]] * 4
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("note: this runs without CUDA graphs")
    assert torch.cuda.current_stream() == torch.cuda.default_stream()
    test_shapes_are_bounded_and_every_result_is_right()


@pytest.mark.parametrize("name", ["vlt", "lscm"])
def test_a_replay_gives_the_eager_gradients_at_the_papers_sizes(name):
    torch.manual_seed(0)
    model = build_model(model_preset(name, "paper"), 50).place(CUDA).train()
    trained, side = [p for p in model.parameters() if p.requires_grad], model.config.image_size

    def gradients(form, *inputs):
        with torch.autocast("cuda", torch.bfloat16):
            loss = form(*inputs).sigmoid().sum()
        return torch.cat([grad.flatten() for grad in torch.autograd.grad(loss, trained)])

    replayed = Replayed(lambda *inputs: gradients(model, *inputs), CUDA, "this")
    for seed in range(5):
        images = torch.randint(256, (2, side, side, 3), dtype=torch.uint8, device=CUDA).permute(0, 3, 1, 2)
        tokens, parents = torch.randint(2, 50, (2, 2, 9), device=CUDA)
        inputs, results = (images, tokens, parents % 9, torch.arange(2, device=CUDA)), []
        for run in (replayed, lambda *i: gradients(model, *i), lambda *i: gradients(twin(model), *i)):
            torch.manual_seed(seed)
            results.append(run(*inputs))
        found, eager, reference = results
        # Atomic additions in torch's own kernels differ from run to run.
        assert (found - eager).norm() < 0.01 * eager.norm()
        assert torch.cosine_similarity(found, reference, 0) > 0.98
    assert replayed.graphs


@pytest.mark.parametrize(
    "options",
    [
        ["--model", "vlt", "--precision", "float32", "--vlt.dropout", 0.1, "--accumulate", 2],
        ["--model", "lscm", "--precision", "float32", "--backbone.dropout", 0.2],
        ["--model", "lscm", "--precision", "float16"],
    ],
    ids=str,
)
def test_training_and_resuming_end_where_eager_training_does(tmp_path, monkeypatch, captures, options):
    monkeypatch.setitem(shapes.SCENES, "val", 4)
    common = [
        *options,
        "--device",
        "cuda",
        "--workers",
        0,
        "--recipe.min_steps",
        12,
        "--recipe.learning_rate",
        1e-4,
    ]
    with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
        train(*common, "--out", tmp_path / "start", "--max_steps", 1)
        train(*common, "--out", tmp_path / "graphs", "--max_steps", 5)
        train("--resume", "--device", "cuda", "--out", tmp_path / "graphs", "--max_steps", 12)
        assert [len(replayed.graphs) for replayed in captures] == [0, 1, 1]
        monkeypatch.setenv("REFSEG_FAST_GRAPHS", "0")
        train(*common, "--out", tmp_path / "eager")
    assert len(captures) == 3

    def weights(run):
        state = safetensors.torch.load_file(tmp_path / run / "last.safetensors")
        return torch.cat([t.flatten() for key, t in state.items() if key.endswith(("weight", "bias"))])

    assert (weights("graphs") - weights("eager")).norm() < 0.05 * (weights("eager") - weights("start")).norm()


@pytest.mark.parametrize("name", ["vlt", "lscm"])
def test_repeated_prediction_follows_the_model(trained, captures, name):
    on_gpu, on_cpu = refseg_fast.load(trained[name], "cuda"), refseg_fast.load(trained[name], "cpu")
    phrases = ["red circle", "the square on the left", "triangle"]

    def assert_agree():
        for index in range(3):
            image = shapes.ShapeScene("val", index).image()
            found, expected = (s.predict(image, phrases[index:] + phrases[:index]) for s in (on_gpu, on_cpu))
            np.testing.assert_allclose(found.probabilities, expected.probabilities, atol=0.02)
        return found.probabilities

    def last_layer(model):
        return model.head if name == "lscm" else model.mask_decoder.logit

    changes = [
        lambda layer: layer.bias.data.add_(1),
        lambda layer: setattr(layer, "bias", torch.nn.Parameter(layer.bias + 1)),
        lambda layer: setattr(layer.bias, "data", layer.bias.data + 1),
        lambda layer: layer.register_forward_hook(lambda _, __, output: output + 1),
    ]
    before = assert_agree()
    for change in changes:
        assert captures[-1].graphs
        for segmenter in (on_gpu, on_cpu):
            change(last_layer(segmenter.model))
        before, earlier = assert_agree(), before
        assert np.abs(before - earlier).max() > 0.1
    assert not captures[-1].graphs
    copy.deepcopy(on_gpu)


@pytest.mark.parametrize("protocol", ["standard", "vlt", "lscm"])
def test_scoring_waits_once_a_batch_and_agrees_with_the_cpu(trained, monkeypatch, protocol):
    monkeypatch.setitem(shapes.SCENES, "val", 6)
    checkpoint, split = load_checkpoint(trained["vlt"]), shapes.shapes_split("val")
    expected = score_model(checkpoint, split, protocol=protocol)
    checkpoint.model.place(CUDA)
    score_model(checkpoint, split, protocol=protocol)
    with pytest.warns(UserWarning) as caught:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            found = score_model(checkpoint, split, protocol=protocol)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert sum("synchronizing CUDA" in str(warning.message) for warning in caught) == 3
    assert [result.id for result in found] == [result.id for result in expected]
    assert np.mean([abs(ours.iou - theirs.iou) for ours, theirs in zip(found, expected, strict=True)]) < 0.01
