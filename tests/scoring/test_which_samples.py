"""Which part of a dataset `evaluate` scores."""

import json
import shutil

import numpy as np
import pytest
import safetensors.torch
from PIL import Image

from refseg_fast import evaluate, scoring
from refseg_fast.checkpoints import read_description
from refseg_fast.data.datasets import DataConfig, open_split
from refseg_fast.errors import InputError
from refseg_fast.training import run as training_run
from tests.datasets import box, write_lines, write_refer
from tests.launch import train

QUICK = ["--preset", "tiny", "--recipe.batch_size", 4, "--recipe.min_steps", 4, "--max_steps", 1]


@pytest.fixture(autouse=True)
def no_pictures(monkeypatch):
    monkeypatch.setattr(training_run, "draw_samples", lambda *_: None)


def write_data(path, photos, text="red", splits=()):
    """A line for each number of `photos`. Equal numbers are copies of one photo."""
    path.parent.mkdir(exist_ok=True)
    lines = []
    for number, photo in enumerate(photos):
        pixels = np.random.default_rng(photo).integers(0, 256, (16, 16, 3), np.uint8)
        Image.fromarray(pixels).save(path.with_name(name := f"{photo}-{number}.png"))
        lines.append({"image": name, "text": text, "mask": [box(2, 2, 9, 9)]})
        lines[-1] |= {"split": splits[number]} if splits else {}
    return write_lines(path, lines)


def scored(checkpoint, **options):
    return [(s["split"], s["samples"]) for s in scoring.evaluate(checkpoint, device="cpu", **options)]


def test_only_a_run_s_own_file_keeps_its_held_out_tenth(tmp_path):
    data, run = write_data(tmp_path / "own" / "data.jsonl", range(20)), tmp_path / "run"
    train(*QUICK, "--data", data, "--out", run)
    alone = shutil.copy(run / "model.safetensors", tmp_path)
    renamed = write_data(tmp_path / "moved" / "renamed.jsonl", range(20))
    corrected = write_data(tmp_path / "corrected" / "data.jsonl", range(20), "reddish")
    assert scored(run) == [("val", 2)]
    for own in (data, renamed, corrected):
        assert scored(alone, data=own) == [("val", 2)]

    test = write_data(tmp_path / "test" / "data.jsonl", range(100, 140))
    other_phrases = write_data(tmp_path / "own" / "hard.jsonl", range(20), "blue")
    assert scored(run, data=test) == [("all", 40)]
    assert scored(run, data=test, split="val") == [("val", 40)]
    assert scored(run, data=other_phrases) == [("all", 20)]
    assert scored(run, data=write_data(tmp_path / "one.jsonl", [3])) == [("all", 1)]
    with pytest.raises(InputError, match="is scored whole"):
        scored(run, data=test, split=["val", "test"])
    for line in range(1, 41):
        Image.new("L", (16, 16)).save(tmp_path / f"{line}_0.png")
    assert scored(None, masks=tmp_path, data=test) == [("all", 40)]


def test_the_default_split_is_the_run_s(tmp_path, capsys):
    data = write_data(tmp_path / "data.jsonl", range(5), splits=["train", "train", "dev", "dev", "val"])
    train(*QUICK, "--data", data, "--val_split", "dev", "--out", tmp_path / "run")
    assert scored(tmp_path / "run") == scored(tmp_path / "run" / "last.safetensors") == [("dev", 2)]
    other = write_data(tmp_path / "other.jsonl", range(3), splits=["train", "val", "val"])
    assert scored(tmp_path / "run", data=other) == [("val", 2)]
    capsys.readouterr()
    evaluate.main([str(tmp_path / "run"), "--split", "val", "--split", "dev", "--json", "--device", "cpu"])
    assert [json.loads(line)["split"] for line in capsys.readouterr().out.splitlines()] == ["val", "dev"]


def test_the_default_dataset_is_the_run_s(tmp_path):
    refs = [(n, split, [box(2, 2, 9, 9)], ["red"]) for n, split in enumerate(["train", "val", "val"])]
    write_refer(tmp_path / "refer", refs, dataset="refcoco+")
    train(*QUICK, "--data", tmp_path / "refer", "--out", tmp_path / "run")
    write_refer(tmp_path / "refer", refs[:2])
    assert scored(tmp_path / "run") == [("val", 2)]
    assert scored(tmp_path / "run", dataset="refcoco") == [("val", 1)]


def test_a_split_that_0_1_0_chose_stays_the_run_s(tmp_path, monkeypatch):
    data, run = write_data(tmp_path / "data.jsonl", [n // 4 for n in range(20)]), tmp_path / "run"
    sizes = [
        open_split(DataConfig(data=str(data)), "val", "rules", d).image_count
        for d in ("by_name", "by_content")
    ]
    assert sizes == [2, 4]
    with monkeypatch.context() as patch:
        patch.setattr(training_run, "choose_division", lambda _: "by_name")
        train(*QUICK, "--data", data, "--out", run)
    for file in run.glob("*.safetensors"):
        description, tensors = read_description(file), safetensors.torch.load(file.read_bytes())
        for key in ("division", "fingerprint", "val_split"):
            del description["training"][key]
        safetensors.torch.save_file(tensors, file, {"refseg_fast": json.dumps(description)})
    train(*QUICK, "--data", data, "--init", run, "--out", tmp_path / "tuned")
    assert scored(run) == scored(run, data=data) == scored(tmp_path / "tuned") == [("val", 2)]
    for last_step in (2, 3):
        train("--resume", "--out", run, "--max_steps", last_step)
    assert scored(run) == scored(run / "last.safetensors", data=data) == [("val", 2)]


@pytest.mark.parametrize("option", [{"shuffle_sentences": True}, {"precision": "bfloat16"}, {"model": "vlt"}])
def test_a_model_s_options_are_refused_for_masks(option):
    with pytest.raises(InputError, match="does nothing to --masks"):
        scoring.evaluate(masks="folder", **option)
