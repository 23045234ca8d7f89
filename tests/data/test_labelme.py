import base64
import io
import json
import math

import numpy as np
import pytest
from PIL import Image

from refseg_fast.data.datasets import DataConfig, open_split
from refseg_fast.errors import InputError
from tests.datasets import areas, samples_of, write_json, write_photo

SMALL, LARGE = [[4, 6], [24, 6], [24, 16], [4, 16]], [[30, 20], [60, 20], [60, 40], [30, 40]]


def shape(label, points, kind="polygon", **keys):
    return {"label": label, "points": points, "group_id": None, "shape_type": kind} | keys


def write(file, *shapes, seed=0, **keys):
    photo = write_photo(file.with_suffix(".png"), seed)
    document = {"version": "5.5.0", "shapes": shapes, "imagePath": photo.name, "imageData": None}
    return write_json(file, document | {"imageHeight": 48, "imageWidth": 64} | keys)


def as_base64(pixels):
    Image.fromarray(pixels).save(encoded := io.BytesIO(), "PNG")
    return base64.b64encode(encoded.getvalue()).decode()


@pytest.mark.parametrize(
    "drawn",
    [
        shape("dog", SMALL),
        {"label": "dog", "points": SMALL},
        shape("dog", [[24, 16], [4, 6]], "rectangle"),
        shape("dog", SMALL, "rectangle"),
        shape("dog", SMALL, "oriented_rectangle"),
        shape(
            "dog",
            [[3, 6], [23, 15]],
            "mask",
            mask=as_base64(np.pad(np.ones((10, 20), np.uint8), [(0, 0), (1, 0)])),
        ),
    ],
)
def test_every_shape_of_one_mask(tmp_path, drawn):
    mask = open_split(DataConfig(data=write(tmp_path / "a.json", drawn)), None).scene(0).mask(0)
    assert mask.sum() == mask[6:16, 4:24].sum() == 200


def test_a_circle(tmp_path):
    mask = open_split(
        DataConfig(data=write(tmp_path / "a.json", shape("o", [[30, 24], [42, 33]], "circle"))), None
    )
    rows, columns = np.nonzero(mask.scene(0).mask(0))
    assert len(rows) == pytest.approx(math.pi * 15**2, rel=0.01)
    assert np.hypot(columns + 0.5 - 30, rows + 0.5 - 24).max() < 15.2


def test_ignored_regions_background_and_points(tmp_path):
    hole, point = shape("_background_", [[4, 6], [9, 16]], "rectangle"), shape("nose", [[5, 5]], "point")
    write(
        tmp_path / "a.json", shape("dog", SMALL), hole, shape("cat", SMALL), point, shape("__ignore__", LARGE)
    )
    assert areas(tmp_path) == [("dog", 150, 600), ("cat", 200, 600)]


@pytest.mark.parametrize(("groups", "objects"), [((None, None), 2), ((1, 2), 2), ((0, 0), 1)])
def test_shapes_of_one_group_are_one_object(tmp_path, groups, objects):
    write(
        tmp_path / "a.json",
        *(shape("dog", p, group_id=g) for p, g in zip((SMALL, LARGE), groups, strict=True)),
    )
    assert areas(tmp_path) == [("dog", 800)]
    assert open_split(DataConfig(data=tmp_path), None, made=True).expression_count == objects


@pytest.mark.parametrize("way", ["embedded", "renamed", "renamed and embedded", "elsewhere"])
def test_the_right_photo_is_found(tmp_path, way):
    photo, keys = np.array(Image.open(write_photo(tmp_path / "photos" / "a.png", 0))), {}
    if "embedded" in way:
        keys["imageData"] = as_base64(photo)
    if "renamed" in way:
        keys["imagePath"] = write_photo(tmp_path / "labels" / "b.png", 1).name
    if way == "elsewhere":
        keys["imagePath"] = "..\\photos\\a.png"
    file = write(tmp_path / "labels" / "a.json", shape("dog", SMALL), **keys)
    if way != "renamed":
        file.with_suffix(".png").unlink()
    assert np.array_equal(open_split(DataConfig(data=tmp_path), None).scene(0).image(), photo)


def test_folders_name_the_splits_and_photos_do_not(tmp_path):
    for seed, name in enumerate(["train/test_tube", "train/a/b/c/test_tube", "valid/train"]):
        write(tmp_path / f"{name}.json", shape(f"thing{seed}", SMALL), seed=seed)
    (tmp_path / "train" / "._a.json").write_bytes(b"\0")
    (tmp_path / "train" / "loop").symlink_to(tmp_path)
    write_json(tmp_path / "results.jsonl", {"image": "a.png", "text": "it", "no_target": False, "iou": 1})
    write_json(tmp_path / "settings.json", {"labels": []})
    assert [len(areas(tmp_path, split)) for split in ("train", "val", None)] == [2, 1, 3]
    assert len({e.id for e, _ in samples_of(open_split(DataConfig(data=tmp_path), None))}) == 3
    write(tmp_path / "valid" / "new.json", shape("dog", SMALL))
    assert len(areas(tmp_path, "val")) == 2


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", r"b\.json, line 1: not JSON"),
        ('{"shapes": [{"label": "dog"', r"b\.json, line 1: not JSON"),
        ('{"shapes": [{"points": []}]}', "'label' is missing"),
        (
            json.dumps({"shapes": [shape("dog", [1, 2, 3])]}),
            r"b\.json, dog: a polygon lacks its \[x, y\] points",
        ),
        (json.dumps({"shapes": [shape("dog", SMALL, "cuboid")]}), "'cuboid' is not read"),
    ],
)
def test_a_damaged_file_stops_the_run_or_is_skipped(tmp_path, content, message):
    write(tmp_path / "a.json", shape("dog", SMALL))
    write(tmp_path / "b.json").write_text(content)
    with pytest.raises(InputError, match=f"1 missing or broken.*{message}"):
        areas(tmp_path)
    assert areas(tmp_path, skip_broken=True) == [("dog", 200)]


def test_reasonseg(tmp_path):
    inside = [[34, 24], [44, 24], [44, 34], [34, 34]]
    shapes = [shape("target", inside), shape("ignore", LARGE), shape("target", SMALL), shape("flag", LARGE)]
    for name, drawn in {"a": shapes, "b": shapes[3:]}.items():
        write_photo(tmp_path / "val" / f"{name}.jpg")
        document = {"text": [f"the café’s {name}?"], "is_sentence": True, "shapes": drawn}
        (tmp_path / "val" / f"{name}.json").write_bytes(
            json.dumps(document, ensure_ascii=False).encode("cp1252")
        )
    assert areas(tmp_path, "val") == [("the café’s a?", 300, 500), ("the café’s b?", 0)]
    split = open_split(DataConfig(data=tmp_path), "val", made=True)
    assert [(e.no_target, e.made) for e, _ in samples_of(split)] == [(False, False), (True, False)]
