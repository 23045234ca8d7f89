"""What a prediction offers, on logits that are set by hand where the right answer must be known."""

import io
import json
import pickle

import numpy as np
import pytest
import torch
from PIL import Image
from pycocotools import mask as coco

import refseg_fast
from refseg_fast import predict
from refseg_fast.checkpoints import load_checkpoint, save_checkpoint
from refseg_fast.data.image_files import read_image
from refseg_fast.data.images import place
from refseg_fast.data.shapes import ShapeScene
from refseg_fast.errors import InputError
from refseg_fast.inference.edges import Edges
from refseg_fast.inference.prediction import Prediction

PICTURE = ShapeScene("val", 0).image()[:100]
TEXTS = ["red circle", "the square on the left"]


@pytest.fixture(scope="module")
def segmenter(trained):
    return refseg_fast.load(trained["vlt"], "cpu")


@pytest.fixture
def by_hand(segmenter):
    """On a photo of 32×64: an object of rows 4 to 11 and columns 20 to 49, and an absent one."""
    coarse = torch.full((2, 64, 64), -3.0)
    coarse[0, 20:28, 20:50], coarse[0, 22, 22], coarse[1, 30, 30] = 1, 2, -1
    coarse[:, :10] = 9  # On the padding, above the photo.
    return Prediction(segmenter.read(TEXTS), coarse, place((32, 64), 64), PICTURE[:32, :64].copy(), True)


def test_scores_and_boxes(by_hand):
    np.testing.assert_allclose(by_hand.scores, [1 / (1 + np.exp(-2)), 1 / (1 + np.e)])
    assert by_hand.boxes.tolist() == [[20, 4, 50, 12], [0, 0, 0, 0]]
    assert by_hand.masks.sum((1, 2)).tolist() == [8 * 30, 0]
    assert "red circle (0.88)" in repr(by_hand)


def test_a_threshold_changes_masks_and_boxes_and_no_score(by_hand):
    assert by_hand.masks[0].sum() > 1
    strict, lax = by_hand.with_threshold(0.8), by_hand.with_threshold(0.2)
    assert strict.boxes.tolist() == [[22, 6, 23, 7], [0, 0, 0, 0]]
    assert lax.boxes.tolist() == [[20, 4, 50, 12], [30, 14, 31, 15]]
    assert np.array_equal(strict.scores, by_hand.scores)
    assert np.array_equal(lax.masks, lax.probabilities > 0.2)


@pytest.mark.parametrize("threshold", [0, 1, 50, -0.1, float("nan"), "0.5", None])
def test_a_threshold_is_a_probability(segmenter, threshold):
    with pytest.raises(InputError, match="between 0 and 1"):
        segmenter.predict(PICTURE, TEXTS, threshold)


def test_a_cutout_holds_nothing_of_the_background(by_hand):
    pixels = np.array(by_hand.cutout())
    assert np.array_equal(pixels[4:12, 20:50, :3], PICTURE[4:12, 20:50])
    assert (pixels[4:12, 20:50, 3] == 255).all()
    pixels[4:12, 20:50] = 0
    assert not pixels.any()


def test_saving_replaces_only_the_same_picture(by_hand, tmp_path):
    first = by_hand.save(tmp_path / "out", cutouts=True)
    assert [
        np.array_equal(np.array(Image.open(p)) == 255, m) for p, m in zip(first, by_hand.masks, strict=True)
    ] == [True] * 2
    assert len(list((tmp_path / "out").iterdir())) == 6
    assert by_hand.save(tmp_path / "out") == first
    assert by_hand.with_threshold(0.8).save(tmp_path / "out", overlays=False)[0] != first[0]
    assert len(list((tmp_path / "out").iterdir())) == 7
    with pytest.raises(InputError, match="takes a folder"):
        by_hand.save(tmp_path / "mask.png")


def test_a_notebook_shows_the_outline(by_hand):
    pixels = np.array(Image.open(io.BytesIO(by_hand._repr_png_())).convert("RGB")).astype(int)
    is_outline = np.abs(pixels - [0, 230, 255]).sum(2) < 60
    half = pixels.shape[1] // 2
    assert is_outline[:, :half].any() and not is_outline[:, half:].any()


def test_a_model_without_absent_phrases_says_that_it_has_no_scores(segmenter):
    result = segmenter.predict(PICTURE, TEXTS)
    assert result.scores is None and "no scores" in repr(result)
    assert np.array_equal(pickle.loads(pickle.dumps(result)).masks, result.masks)


def test_an_encoded_image_runs_the_backbone_once(segmenter):
    expected, calls = segmenter.predict(PICTURE, TEXTS), []
    with segmenter.model.backbone.register_forward_hook(lambda *_: calls.append(1)):
        encoded = segmenter.encode(PICTURE)
        answers = [segmenter.predict(encoded, text).coarse for text in TEXTS]
    assert len(calls) == 1
    torch.testing.assert_close(torch.cat(answers), expected.coarse, rtol=1e-4, atol=1e-4)
    with pytest.raises(InputError, match="another segmenter"):
        segmenter.with_precision("bfloat16").predict(encoded, TEXTS)


def test_tensors_in_each_usual_form():
    last = torch.from_numpy(PICTURE)
    first = last.permute(2, 0, 1)
    for tensor in (last, first, first[None], first / 255, (last / 255).double().requires_grad_()):
        assert np.array_equal(read_image(tensor), PICTURE)
    assert np.array_equal(read_image(first[:1]), PICTURE[..., [0, 0, 0]])
    for wrong in (first.float(), (first - 110.0) / 60, first * torch.nan):
        with pytest.raises(InputError, match="outside 0 to 1"):
            read_image(wrong)
    with pytest.raises(InputError, match="must be uint8"):
        read_image(torch.stack([first, first]))


def disc_and_a_rough_guess():
    rows, columns = np.indices((600, 900))
    disc = np.hypot(rows - 300, columns - 400) < 150
    photo = np.where(disc[..., None], [200, 40, 40], [60, 140, 70]).astype(np.uint8)
    return disc, photo, torch.from_numpy((150 - np.hypot(rows - 306, columns - 407)) / 4).float().clamp(-8, 8)


def test_edges_move_to_the_object_at_full_size():
    disc, photo, guess = disc_and_a_rough_guess()
    assert ((guess > 0).numpy() != disc).sum() > 5000
    assert ((Edges(photo).follow(guess) > 0).numpy() != disc).sum() < 50


def test_edges_leave_alone_what_colours_say_nothing_about_and_what_is_empty():
    _, photo, guess = disc_and_a_rough_guess()
    torch.testing.assert_close(Edges(photo * 0 + 90).follow(guess), guess, atol=0.01, rtol=0)
    assert (Edges(photo).follow(guess.clamp(max=-0.01)) < 0).all()
    for height, width in [(1, 1), (1, 900), (3, 2)]:
        assert Edges(photo[:height, :width].copy()).follow(guess[:height, :width]).isfinite().all()


@pytest.mark.parametrize("has_scores", [False, True])
def test_the_command_writes_one_file_of_lines(trained, tmp_path, capsys, has_scores):
    checkpoint, lines, out = load_checkpoint(trained["vlt"]), tmp_path / "all.jsonl", tmp_path / "out"
    checkpoint.training["absent_phrases"] = has_scores
    save_checkpoint(tmp_path / "model.safetensors", checkpoint)
    photos = {str(tmp_path / "a.png"): PICTURE, str(tmp_path / "b.png"): PICTURE[::-1]}
    for path, pixels in photos.items():
        Image.fromarray(pixels).save(path)
    flags = [
        "--out",
        out,
        "--jsonl",
        lines,
        "--no_overlays",
        "--cutouts",
        "--threshold",
        0.3,
        "--device",
        "cpu",
    ]
    arguments = list(map(str, [tmp_path, *photos, *TEXTS, *flags]))
    assert predict.main(arguments) == 0
    assert ("no scores" in capsys.readouterr().err) != has_scores
    assert sorted(path.suffixes[-2] for path in out.iterdir()) == [".cutout"] * 4 + [".mask"] * 4
    entries, segmenter = [*map(json.loads, lines.read_text().splitlines())], refseg_fast.load(tmp_path, "cpu")
    assert [(entry["image"], entry["text"]) for entry in entries] == [(p, t) for p in photos for t in TEXTS]
    for number, entry in enumerate(entries):
        result = segmenter.predict(entry["image"], TEXTS, threshold=0.3)
        assert np.array_equal(coco.decode(entry["segmentation"]), result.mask(number % 2))
        left, top, width, height = coco.toBbox(entry["segmentation"])
        assert entry["box"] == [left, top, left + width, top + height]
        assert entry["score"] == (result.scores[number % 2] if has_scores else None)
    with pytest.raises(InputError, match="must be a new file"):
        predict.main(arguments)
    assert len(lines.read_text().splitlines()) == 4
