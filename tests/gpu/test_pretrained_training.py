import pytest
import safetensors.torch
import torch

from refseg_fast.training import step
from tests.launch import train

pytest.importorskip("transformers")
from tests.pretrained import save_encoder


@pytest.mark.parametrize(
    ("preset", "image", "text", "frozen"),
    [
        ("tiny", "dinov2", "siglip", "true"),
        ("tiny", "clip", "clip", "false"),
        ("base", "dinov2", "siglip", "true"),
    ],
)
def test_a_step_with_pretrained_encoders_is_a_graph_and_follows_the_eager_one(
    tmp_path, own_data, monkeypatch, preset, image, text, frozen
):
    steps, construct = [], step.TrainingStep.__init__
    monkeypatch.setattr(
        step.TrainingStep, "__init__", lambda self, *given: (steps.append(self), construct(self, *given))[1]
    )
    flags = ["--backbone.name", save_encoder(tmp_path / "image", image), "--backbone.frozen", frozen]
    flags += ["--text.encoder", save_encoder(tmp_path / "text", text), "--text.frozen", frozen]
    flags += ["--data", own_data, "--preset", preset, "--image_size", 64, "--recipe.epochs", 0]
    flags += ["--recipe.min_steps", 6, "--device", "cuda", "--precision", "float32"]
    weights = []
    for graphs in "10":
        monkeypatch.setenv("REFSEG_FAST_GRAPHS", graphs)
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            train(*flags, "--out", tmp_path / graphs)
        stored = safetensors.torch.load_file(tmp_path / graphs / "last.safetensors")
        weights.append(torch.cat([t.flatten().float() for n, t in sorted(stored.items()) if "model." in n]))
    assert steps[0].replayed.graphs
    assert (weights[0] - weights[1]).norm() < 0.01 * weights[1].norm()
