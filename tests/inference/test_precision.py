import dataclasses

import pytest
import torch
from PIL import Image

import refseg_fast
from refseg_fast import devices, predict
from refseg_fast.checkpoints import Checkpoint, load_checkpoint
from refseg_fast.data import shapes
from refseg_fast.errors import InputError
from refseg_fast.inference.replay import RepeatedLogits
from refseg_fast.inference.segmenter import Segmenter
from refseg_fast.models import build_model

PHOTO = shapes.ShapeScene("val", 0).image()


@pytest.mark.parametrize(
    ("fastest", "changes", "expected"),
    [
        ("bfloat16", {"image_size": 256}, "bfloat16"),
        ("float32", {"image_size": 256}, "float32"),
        ("bfloat16", {"image_size": 64}, "float32"),
        ("bfloat16", {"image_size": 256, "model": "mine.Model"}, "float32"),
    ],
)
def test_the_default(trained, monkeypatch, fastest, changes, expected):
    monkeypatch.setattr(devices, "fastest_precision", lambda device: fastest)
    loaded = load_checkpoint(trained["vlt"])
    model = build_model(dataclasses.replace(loaded.model.config, **changes), len(loaded.tokenizer.vocabulary))
    assert Segmenter(Checkpoint(model, loaded.tokenizer), torch.device("cpu")).precision == expected


@pytest.mark.parametrize("name", ["vlt", "lscm"])
def test_bfloat16_runs_and_keeps_the_score(trained, name, monkeypatch):
    monkeypatch.setitem(shapes.SCENES, "val", 10)
    samples = refseg_fast.open_dataset(None, split="val")
    half = refseg_fast.load(trained[name], "cpu", precision="bfloat16")
    full = half.with_precision("float32")
    in_half, in_full = (refseg_fast.score(each.predict, samples)["mean_iou"] for each in (half, full))
    assert 0 < abs(in_half - in_full) < 0.003
    assert refseg_fast.score(half, samples)["mean_iou"] == pytest.approx(in_full, abs=2e-5)


def test_graph_replay_keeps_the_precision(trained, pretended_graphs):
    segmenter = refseg_fast.load(trained["vlt"], "cpu", precision="bfloat16")
    repeated = RepeatedLogits(segmenter.model, "bfloat16")
    _, *inputs = segmenter._inputs(PHOTO, segmenter.read("red circle"))
    for _ in range(3):
        assert torch.equal(repeated(*inputs), segmenter.predict(PHOTO, "red circle").coarse)


def test_each_precision_has_its_own_files(trained, tmp_path, capsys):
    Image.fromarray(PHOTO).save(tmp_path / "photo.png")
    arguments = [str(trained["vlt"]), str(tmp_path / "photo.png"), "circle", "--out", str(tmp_path / "out")]
    for precision in ("float32", "bfloat16"):
        predict.main([*arguments, "--precision", precision])
    assert len(set(capsys.readouterr().out.splitlines())) == 2
    with pytest.raises(InputError, match="unknown precision 'int8': choose from auto, float32"):
        predict.main([*arguments, "--precision", "int8"])
