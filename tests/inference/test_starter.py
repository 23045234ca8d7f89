"""The model that comes with the package. Tests that run it skip if its encoders cannot be downloaded."""

import json
import shutil

import numpy as np
import pytest
import torch

import refseg_fast
from refseg_fast.checkpoints import STARTER_FILE, model_file, read_description
from refseg_fast.data.shapes import ShapeScene
from refseg_fast.scoring import evaluate
from refseg_fast.scoring.evaluation import score_photos
from tests.launch import finish, parse_config, start
from tests.pretrained import downloaded


@pytest.fixture(scope="module")
def starter():
    return downloaded(lambda: refseg_fast.load(device="cpu"))


def test_it_is_small_and_names_its_encoders_and_no_path():
    assert STARTER_FILE.stat().st_size < 8e6
    described = read_description("starter")
    assert {origin["name"] for origin in described["encoders"].values() if origin["digest"]} == {
        "facebook/dinov2-small",
        "google/siglip-base-patch16-224",
    }
    assert '"/' not in json.dumps(described | {"pieces": None})


def test_a_run_of_that_name_comes_first(trained, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "starter").mkdir()
    assert model_file("starter") == STARTER_FILE
    shutil.copy(trained["lscm"] / "model.safetensors", "starter")
    assert refseg_fast.load("starter", "cpu").model.config.model == "lscm"


def test_fine_tuning_takes_the_base_recipe(own_data):
    config = parse_config(["--init", "starter", "--data", own_data])
    assert (config.run.preset, config.model.additions.presence) == ("base", True)


def test_without_the_hub_it_says_what_to_do(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    _, error = finish(start("-m", "refseg_fast.predict", "starter", "photo.jpg", "dog"), 1)
    assert "could not download" in error and "check the connection" in error and error.count("\n") == 1


def test_an_absent_phrase_gives_an_empty_mask_and_a_low_score(starter):
    result = starter.predict(ShapeScene("val", 0).image(), ["giraffe", "the bus on the left"])
    assert not result.masks.any() and (result.scores < 0.5).all()


def test_it_tells_left_from_right_on_real_photos(starter, shared_data):
    samples = refseg_fast.open_dataset(shared_data / "refer", split="val")
    sided = list({s.scene.name: s for s in samples if "left" in s.text.split()}.values())[:12]
    asked, opposite = [], []
    for sample in sided:
        result = starter.predict(
            starter.encode(sample.image), [sample.text, sample.text.replace("left", "right")]
        )
        for ious, mask in zip((asked, opposite), result.masks, strict=True):
            ious.append((mask & sample.mask).sum() / (mask | sample.mask).sum())
    assert np.mean(asked) > 0.55 and np.mean(opposite) < 0.25


def test_evaluate_scores_only_the_coco_photos_that_were_held_out(starter, shared_data, monkeypatch):
    def nothing(checkpoint, split, **_):
        return score_photos(lambda image, texts: torch.zeros(len(texts), *image.shape[:2]), split)

    monkeypatch.setattr("refseg_fast.scoring.run.load", lambda *_, **__: starter)
    monkeypatch.setattr("refseg_fast.scoring.scorer.score_model", nothing)
    (scores,) = evaluate("starter", data=shared_data / "coco", device="cpu")
    assert (scores["split"], scores["images_seen_in_training"]) == ("val", 0)
