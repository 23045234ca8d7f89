import pytest
import safetensors.torch
import torch

from refseg_fast.data import feature_store
from refseg_fast.training import step
from tests.launch import train


@pytest.mark.parametrize("workers", [0, 1])
def test_a_cached_step_is_a_graph_and_follows_the_uncached_one(tmp_path, own_data, monkeypatch, workers):
    monkeypatch.setenv("REFSEG_FAST_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(feature_store, "RESERVED_BYTES", 0)
    steps, construct = [], step.TrainingStep.__init__
    monkeypatch.setattr(
        step.TrainingStep, "__init__", lambda self, *given: (steps.append(self), construct(self, *given))[1]
    )
    flags = ["--data", own_data, "--preset", "tiny", "--backbone.frozen", "true", "--recipe.min_steps", 6]
    flags += ["--device", "cuda", "--precision", "float32", "--workers", workers]
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        train(*flags, "--out", tmp_path / "default")
        train(*flags, "--out", tmp_path / "cached", "--feature_cache_gb", 1)
    assert [bool(each.features) for each in steps] == [False, True]
    assert steps[1].replayed.graphs and len(list(tmp_path.rglob("*.features"))) == 6
    runs = [safetensors.torch.load_file(tmp_path / run / "last.safetensors") for run in ("cached", "default")]
    found, expected = (
        torch.cat([t.flatten().float() for name, t in sorted(run.items()) if name.startswith("model.")])
        for run in runs
    )
    assert (found - expected).norm() < 0.01 * expected.norm()
