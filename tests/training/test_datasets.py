"""Whole runs on exports, and on several datasets at once."""

import json

import yaml

from refseg_fast.scoring import evaluate
from tests.datasets import box, write_coco
from tests.launch import parse_config, train

DOGS = [("dog", [box(2, 10, 12, 20)]), ("dog", [box(40, 10, 62, 40)])]
CROWDED = [("cat", [box(2, 10, 12, 20)]), ("cat", [box(40, 10, 62, 40)], {"iscrowd": 1})]


def test_paths_from_flags_and_from_yaml(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    both = [str(tmp_path / name) for name in ("a", "2024")]
    for flags in (
        ["--data", "a", "2024"],
        ["--data", "a", "--data", "2024"],
        ["--config", "data: [a, '2024']"],
    ):
        assert parse_config(flags).data.data == both
    assert parse_config(["--config", "data: [a, b]", "--data", "a"]).data.data == both[0]
    assert parse_config(["--config", "data: [a]"]).data.data == both[0]


def test_an_export_is_scored_on_what_it_held_out_however_it_is_named(tmp_path):
    file, run = write_coco(tmp_path / "export" / "a.json", [DOGS, CROWDED] * 10), tmp_path / "run"
    train("--preset", "tiny", "--data", file.parent, "--out", run, "--max_steps", 1)
    for data in (None, file, file.parent):
        (scores,) = evaluate(run, data=data)
        assert (scores["samples"], scores["images_seen_in_training"]) == (2, 0)


def test_two_datasets_train_resume_and_are_scored(tmp_path, own_data):
    file, run = write_coco(tmp_path / "export" / "a.json", [DOGS, CROWDED] * 10), tmp_path / "run"
    train("--preset", "tiny", "--data", own_data, file.parent, "--out", run, "--max_steps", 1)
    train("--resume", "--out", run, "--max_steps", 2)
    assert yaml.safe_load((run / "config.yaml").read_text())["data"] == [str(own_data), str(file.parent)]
    (together,), (first,), (second,) = (evaluate(run, data=data) for data in (None, own_data, file))
    assert second["samples"] == 2
    assert together["samples"] == first["samples"] + second["samples"]
    assert [scores["images_seen_in_training"] for scores in (together, first, second)] == [0, 0, 0]
    assert together["samples"] == json.loads((run / "metrics.json").read_text())["samples"]
