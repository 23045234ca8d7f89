"""The command on category names, extra columns and several datasets."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image

import refseg_fast
from refseg_fast import evaluate, scoring
from refseg_fast.training import run as training_run
from tests.datasets import box, write_lines
from tests.launch import train


def write_coco(folder, seed):
    """Ten photos of two dogs and a crowd of them, the last two with a cat in their place."""
    folder.mkdir()
    images, annotations = [], []
    for number in range(10):
        pixels = np.random.default_rng([seed, number]).integers(0, 256, (40, 80, 3), np.uint8)
        Image.fromarray(pixels).save(folder / f"{number}.png")
        images.append({"id": number, "file_name": f"{number}.png", "height": 40, "width": 80})
        for left, top, crowd in [(2, 2, 0), (60, 2, 0), (30, 25, 1)]:
            polygon = [left, top, left + 10, top, left + 10, top + 10, left, top + 10]
            own = {"id": len(annotations), "image_id": number, "category_id": 1 + (number > 7)}
            annotations.append(own | {"segmentation": [polygon], "iscrowd": crowd})
    categories = [{"id": 1, "name": "dog"}, {"id": 2, "name": "cat"}]
    file = folder / f"{folder.name}.json"
    file.write_text(json.dumps({"images": images, "annotations": annotations, "categories": categories}))
    return file


def test_made_phrases_are_scored_only_when_asked(tmp_path):
    data = write_coco(tmp_path / "pets", 0)
    for sample in refseg_fast.open_dataset(data, made=True):
        Image.fromarray(np.ones_like(sample.mask)).save(tmp_path / f"{sample.id}.png")
    (plain,), (made,) = (scoring.evaluate(masks=tmp_path, data=data, made=flag) for flag in (False, True))
    assert (plain["samples"], plain["mean_iou"]) == (10, pytest.approx(200 / (3200 - 100)))
    assert {name: group["samples"] for name, group in plain["by"]["category"].items()} == {"dog": 8, "cat": 2}
    assert "made_samples" not in plain and "no_target_accuracy" not in plain
    assert made["made_samples"] == made["samples"] - 10 > 0
    assert (made["no_target_accuracy"], made["target_accuracy"]) == (0, 1)


def test_the_table_of_a_column(tmp_path, capsys):
    Image.new("L", (16, 16), 255).save(tmp_path / "photo.png")
    cameras = ["new", "old\x1b[2J\nlens", "new"]
    lines = [{"image": "photo.png", "text": "red", "mask": [box(0, 0, 8, 8)], "camera": c} for c in cameras]
    for line in (1, 2, 3):
        shutil.copy(tmp_path / "photo.png", tmp_path / f"{line}_0.png")
    data = write_lines(tmp_path / "data.jsonl", lines)
    evaluate.main(["--masks", str(tmp_path), "--data", str(data), "--by", "camera"])
    assert capsys.readouterr().out.splitlines()[2:] == [
        "  expressions  mean IoU  overall IoU  camera",
        "            2    0.2500       0.2500  new",
        r"            1    0.2500       0.2500  old\x1b[2J lens",
    ]


def test_each_of_a_run_s_datasets_keeps_its_held_out_photos(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(training_run, "draw_samples", lambda *_: None)
    first, second, new = (write_coco(tmp_path / name, seed) for seed, name in enumerate("abc"))
    run = tmp_path / "run"
    train(
        "--preset", "tiny", "--recipe.batch_size", 4, "--max_steps", 1, "--data", first, second, "--out", run
    )
    (together,) = scoring.evaluate(run, by="source", device="cpu")
    assert [group["samples"] for group in together["by"]["source"].values()] == [1, 1]
    assert together["mean_iou"] == pytest.approx(json.loads((run / "metrics.json").read_text())["mean_iou"])
    capsys.readouterr()
    renamed = second.rename(second.with_name("renamed.json"))
    evaluate.main(["--json", "--device", "cpu", "--data", *map(str, [first, renamed, new, run])])
    each = map(json.loads, capsys.readouterr().out.splitlines())
    assert [(s["samples"], s["images_seen_in_training"]) for s in each] == [(1, 0), (1, 0), (10, 0)]
