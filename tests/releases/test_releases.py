"""What 0.1.0 wrote still opens, predicts the same and resumes. `record.py` made the archive."""

import tarfile
from pathlib import Path

import pytest
import safetensors.torch
import torch

import refseg_fast
from refseg_fast.data import shapes
from refseg_fast.errors import InputError
from tests.datasets import box, write_coco
from tests.launch import parse_config, train
from tests.releases import record


@pytest.fixture
def release(tmp_path):
    with tarfile.open(Path(__file__).with_name("0.1.0.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path


@pytest.fixture
def expected(release):
    return safetensors.torch.load_file(release / "expected.safetensors")


def under(prefix, tensors):
    return {key.removeprefix(prefix): tensors[key] for key in sorted(tensors) if key.startswith(prefix)}


@pytest.mark.parametrize("name", record.modules())
def test_a_saved_module_computes_the_same(expected, name):
    module = record.modules()[name][0].eval()
    module.load_state_dict(under(f"{name}.state.", expected))
    found = record.call(name, module, list(under(f"{name}.input.", expected).values()))
    torch.testing.assert_close(found, expected[f"{name}.output"], rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("model", record.SHRUNK)
def test_a_run_predicts_the_same(release, expected, model):
    result = refseg_fast.load(release / model, "cpu").predict(expected["image"].numpy(), record.PHRASES)
    wanted = expected[f"{model}.probabilities"]
    assert (wanted[0] - wanted[1]).abs().max() > 1e-3
    torch.testing.assert_close(torch.from_numpy(result.probabilities), wanted, rtol=0, atol=2e-5)


@pytest.mark.parametrize("model", record.SHRUNK)
def test_a_run_resumes_to_the_same_weights(release, expected, model, monkeypatch):
    monkeypatch.setattr(shapes, "SCENES", {"train": 200, "val": 4})
    stopped = safetensors.torch.load_file(release / model / "last.safetensors")
    train("--resume", "--out", release / model, "--max_steps", record.RESUMED_TO)
    found = safetensors.torch.load_file(release / model / "last.safetensors")
    wanted = {key: t for key, t in under(f"{model}.resumed.", expected).items() if "norm.run" not in key}
    # Adam magnifies the rounding of a single small gradient, so the updates are compared as a whole.
    error, update = (
        torch.cat([(weights[key] - t).flatten() for key, t in wanted.items() if t.is_floating_point()]).norm()
        for weights in (found, stopped)
    )
    assert error < 0.01 * update


@pytest.mark.parametrize("model", record.SHRUNK)
def test_a_run_s_config_file_starts_another(release, model, monkeypatch):
    monkeypatch.setattr(shapes, "SCENES", {"train": 200, "val": 4})
    flags = ["--init", release / model, "--max_steps", 1, "--out", release / "new"]
    assert train("--config", release / model / "config.yaml", *flags) == 0
    new, old = (refseg_fast.load(release / name, "cpu").model.config for name in ("new", model))
    assert new == old


@pytest.mark.parametrize("source", [["--config", "vlt/config.yaml"], ["--resume", "--out", "vlt"]])
def test_a_stored_section_of_the_other_model_excuses_no_flag(release, monkeypatch, source):
    monkeypatch.chdir(release)
    with pytest.raises(InputError, match="pass --model lscm"):
        parse_config([*source, "--init", "vlt", "--lscm.alpha", 0.5])


def test_a_run_is_fine_tuned_on_several_datasets(release, own_data):
    export = write_coco(release / "export" / "a.json", [[("dog", [box(2, 2, 30, 30)])]] * 4)
    flags = ["--preset", "tiny", "--max_steps", 1, "--out", release / "new"]
    assert train("--init", release / "vlt", "--data", own_data, export, *flags) == 0
    assert "dog" in refseg_fast.load(release / "new", "cpu").checkpoint.tokenizer.vocabulary
