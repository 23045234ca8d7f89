import json

import numpy as np
import pytest
import torch
from PIL import Image
from pycocotools import mask as coco

import refseg_fast
from refseg_fast import evaluate, scoring
from refseg_fast.data import shapes
from refseg_fast.data.datasets import DataConfig, open_split
from refseg_fast.data.images import place
from refseg_fast.errors import InputError
from refseg_fast.inference.protocols import protocol_masks
from refseg_fast.scoring.scores import Result, summarize
from refseg_fast.text import parsers
from tests.datasets import box, write_refer
from tests.launch import finish, torchrun


@pytest.fixture
def scored(capsys):
    def run(*arguments):
        capsys.readouterr()
        evaluate.main([*map(str, arguments), "--json", "--device", "cpu"])
        return [json.loads(line) for line in capsys.readouterr().out.splitlines()]

    return run


def test_scores_by_hand():
    results = [Result("", "", "", None, *counts) for counts in [(7, 10), (0, 0), (0, 90), (50, 100)]]
    standard, lscm = summarize(results, "val", "standard"), summarize(results, "val", "lscm")
    assert (standard["mean_iou"], standard["overall_iou"], standard["samples"]) == (0.55, 57 / 200, 4)
    assert list(standard["precision"].values()) == [0.5, 0.5, 0.25, 0.25, 0.25]
    assert list(lscm["precision"].values()) == [0.75, 0.5, 0.5, 0.25, 0.25]


def test_protocols_by_hand():
    # A 64×128 image in a square of 32: rows 8 to 24. Its left half is one colour.
    placement, image = place((64, 128), 32), torch.zeros(3, 32, 32, dtype=torch.uint8)
    image[:, :, :16] = 200
    logits = torch.full((2, 32, 32), -4.0)
    logits[0, 8:24, :16], logits[0, 12, 28], logits[1] = 4, 0.5, -0.5
    standard, vlt, lscm = (
        list(protocol_masks(name, logits, placement, image)) for name in ("standard", "vlt", "lscm")
    )
    assert standard[0][:, :64].all() and not standard[0][:, 64:100].any()
    assert not standard[1].any() and vlt[1].all()
    # The speck is gone, and any share of a foreground pixel counts.
    assert vlt[0][:, 100:].any() and not lscm[0][:, 66:].any() and lscm[0][8:56, :66].all()


def test_predict_gives_the_scored_masks_and_pycocotools_the_same_iou(trained, own_data, scored, tmp_path):
    segmenter, ious = refseg_fast.load(trained["lscm"], "cpu"), {}
    split = open_split(DataConfig(data=str(own_data)), "train", parsers.RULES)
    for scene in map(split.scene, range(split.image_count)):
        for expression in scene.expressions:
            (mask,) = segmenter.predict(scene.name, expression.text).masks
            Image.fromarray(mask).save(tmp_path / f"{expression.id}.png")
            ours, truth = (
                coco.encode(np.asfortranarray(m, np.uint8)) for m in (mask, scene.mask(expression.object))
            )
            ious[expression.id] = coco.iou([ours], [truth], [False]).item()
    assert np.mean(list(ious.values())) > 0.05
    common = ["--data", own_data, "--split", "train"]
    (of_masks,) = scored("--masks", tmp_path, *common, "--results", tmp_path / "each.jsonl")
    assert {
        r["id"]: r["iou"] for r in map(json.loads, (tmp_path / "each.jsonl").read_text().splitlines())
    } == pytest.approx(ious)
    for batch_size in (1, 7):
        (of_model,) = scored(trained["lscm"], *common, "--batch_size", batch_size)
        assert of_model["mean_iou"] == pytest.approx(of_masks["mean_iou"], abs=1e-4)
    (tmp_path / f"{expression.id}.png").unlink()
    with pytest.raises(InputError, match=rf"lacks 1 of .* {expression.id}\.png"):
        scored("--masks", tmp_path, *common)


def test_metrics_json_is_what_evaluate_gives(trained, scored, monkeypatch):
    monkeypatch.setitem(shapes.SCENES, "val", 10)
    logged, (scores,) = json.loads((trained["vlt"] / "metrics.json").read_text()), scored(trained["vlt"])
    for key in ("split", "mean_iou", "overall_iou", "precision", "samples", "protocol"):
        assert scores[key] == pytest.approx(logged[key], abs=1e-4)


def test_several_splits_with_the_published_figure(trained, scored, tmp_path):
    write_refer(
        tmp_path, [(n, split, [box(2, 2, 9, 9)], ["red"]) for n, split in enumerate(["val", "testB"])]
    )
    val, test = scored(trained["lscm"], "--data", tmp_path, "--split", "val", "testB", "--protocol", "lscm")
    assert [scores["published"]["value"] for scores in (val, test)] == [0.6147, 0.5955]
    assert "tiny from random weights" in val["published"]["differences"]
    assert (val["seed"], val["dtype"], val["batch_size"], val["backbone"], val["partition"]) == (
        0,
        "float32",
        16,
        "tiny",
        "unc",
    )
    assert scored(trained["lscm"], "--data", tmp_path, "--protocol", "vlt")[0]["published"] is None


@pytest.mark.parametrize("processes", [2, 3])
def test_processes_count_the_same_samples(trained, own_data, scored, processes):
    # The validation split is one batch, so some processes get nothing.
    arguments = [trained["vlt"], "--data", own_data, "--split", "train", "val", "--batch_size", 4]
    out, _ = finish(
        torchrun(processes, "-m", "refseg_fast.evaluate", *arguments, "--json", "--device", "cpu")
    )
    for together, alone in zip(map(json.loads, out.splitlines()), scored(*arguments), strict=True):
        assert together["samples"] == alone["samples"]
        assert together["mean_iou"] == pytest.approx(alone["mean_iou"], abs=1e-4)


def test_the_python_call_gives_what_the_command_prints(trained, own_data, scored):
    (scores,) = scoring.evaluate(trained["vlt"], data=own_data, split="train", device="cpu")
    assert [scores] == scored(trained["vlt"], "--data", own_data, "--split", "train")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"protocol": "crf"}, "protocol must be standard or vlt or lscm, not 'crf'"),
        ({"batch_size": 0}, "batch_size must be at least 1"),
        ({"masks": "run"}, "run is given twice"),
        ({"datset": "refcoco"}, "no setting datset"),
    ],
)
def test_mistakes(options, message):
    with pytest.raises(InputError, match=message):
        scoring.evaluate("run", **options)
