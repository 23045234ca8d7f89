import csv
import json
import shutil

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from PIL import Image

from refseg_fast.data.cache_folder import cache_folder
from refseg_fast.data.datasets import DataConfig, open_split
from refseg_fast.errors import InputError
from tests.datasets import areas, box, samples_of, write_json, write_lines, write_photo

ROWS = [
    {
        "image": "a.png",
        "text": ["red, small", "it"],
        "mask": [box(4, 6, 24, 16)],
        "ignore": [box(0, 0, 5, 2)],
    },
    {"image": "a.png", "text": ["[big] one"], "mask": [box(30, 20, 60, 40)], "Category": "block", "light": 3},
    {"image": "a.png", "text": ["a cat"], "no_target": True},
]
RIGHT = [("red, small", 200, 10), ("it", 200, 10), ("[big] one", 600), ("a cat", 0)]
COLUMNS = list(dict.fromkeys(key for row in ROWS for key in row))


def write_csv(file, rows=ROWS, cell=json.dumps, above="", **dialect):
    with file.open("w", newline="", encoding="utf-8-sig") as opened:
        opened.write(above)
        writer = csv.DictWriter(opened, COLUMNS, **dialect)
        writer.writeheader()
        writer.writerows({k: cell(v) if isinstance(v, list) else v for k, v in row.items()} for row in rows)
    return file


def write_parquet(file, rows=ROWS):
    file.parent.mkdir(exist_ok=True)
    columns = {key: [row.get(key) for row in rows] for each in rows for key in each}
    pyarrow.parquet.write_table(pyarrow.table(columns), file)
    return file


@pytest.fixture(autouse=True)
def photo(tmp_path):
    return write_photo(tmp_path / "a.png")


@pytest.mark.parametrize(
    "write",
    [
        lambda folder: write_lines(folder / "data.jsonl", ROWS),
        lambda folder: write_csv(folder / "data.csv"),
        lambda folder: write_csv(folder / "data.csv", cell=repr, delimiter=";", above="sep=;\nMy masks\n\n"),
        lambda folder: write_csv(folder / "data.tsv", delimiter="\t"),
        lambda folder: write_parquet(folder / "data.parquet"),
    ],
)
def test_one_table_in_every_kind_of_file(tmp_path, write):
    file = write(tmp_path)
    assert areas(file) == areas(tmp_path) == areas(shutil.copy(file, tmp_path / "named.txt")) == RIGHT
    expressions = open_split(DataConfig(data=file), None).scene(0).expressions
    assert [e.no_target for e in expressions] == [False, False, False, True]
    assert expressions[2].columns == {"category": "block", "light": "3"}


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("a.png,red, small,m.png", "line 3: 4 cells under 3 columns"),
        ('a.png,"red,m.png\na.png,blue,m.png', "line 3: not CSV"),
        ("a.png,red,", 'line 3: no "mask"'),
        ("a.png,['red' 'it'],m.png", "line 3: .* no commas"),
        ("a.png,café,m.png", "save it as .CSV UTF-8"),
    ],
)
def test_mistakes_in_a_csv(tmp_path, rows, message):
    (tmp_path / "data.csv").write_text(f"image,text,mask\n\n{rows}\n", "cp1252")
    with pytest.raises(InputError, match=message):
        areas(tmp_path / "data.csv")


def test_no_target_is_said_and_not_guessed(tmp_path):
    assert areas(write_lines(tmp_path / "data.jsonl", ROWS[2:])) == [("a cat", 0)]
    with pytest.raises(InputError, match='"no_target" is true, and there is a "mask"'):
        areas(write_lines(tmp_path / "data.jsonl", [ROWS[0] | {"no_target": True}]))
    with pytest.raises(InputError, match=r"every mask .* is empty"):
        areas(write_lines(tmp_path / "data.jsonl", [ROWS[2], ROWS[1] | {"mask": []}]))


def test_what_is_ignored_is_part_of_the_fingerprint(tmp_path):
    fingerprints = set()
    for bottom in (2, 3):
        Image.fromarray(np.pad(np.ones((bottom, 64), bool), [(0, 48 - bottom), (0, 0)])).save(
            tmp_path / "i.png"
        )
        file = tmp_path / "data.jsonl"
        if not file.exists():
            write_lines(file, [ROWS[1] | {"ignore": "i.png"}, ROWS[1] | {"ignore": 0}])
        assert areas(file) == [("[big] one", 600, 64 * bottom), ("[big] one", 600)]
        fingerprints.add(open_split(DataConfig(data=file), None).fingerprint)
    assert len(fingerprints) == 2


def test_valid_and_validation_are_val(tmp_path):
    names = ["train", "valid", "Validation", "val"]
    file = write_lines(tmp_path / "data.jsonl", [ROWS[1] | {"split": name} for name in names])
    assert [len(areas(file, name)) for name in [*names, None]] == [1, 3, 3, 3, 4]


def test_files_that_are_named_after_their_splits(tmp_path):
    write_csv(tmp_path / "train.csv", ROWS[:1])
    write_csv(tmp_path / "valid.csv", ROWS[1:])
    assert (areas(tmp_path, "train"), areas(tmp_path, "val")) == (RIGHT[:2], RIGHT[2:])
    write_lines(tmp_path / "train.jsonl", [ROWS[0] | {"split": "test"}])
    write_lines(tmp_path / "val.jsonl", ROWS)
    with pytest.raises(InputError, match="line 1: the split is 'test', and the file's name says 'train'"):
        areas(tmp_path, "train")


def test_embedded_images_and_masks(tmp_path, photo):
    Image.new("L", (64, 48), 255).save(tmp_path / "m.png")
    cells = {
        "image": photo.read_bytes(),
        "mask": {"bytes": (tmp_path / "m.png").read_bytes(), "path": "x.png"},
    }
    file = write_parquet(tmp_path / "data.parquet", [cells | {"text": "all"}])
    assert areas(file) == [("all", 64 * 48)]
    shutil.rmtree(cache_folder() / "embedded")
    assert np.array_equal(open_split(DataConfig(data=file), None).scene(0).image(), Image.open(photo))


def test_the_hub_s_refcoco(tmp_path, photo):
    def row(answer, polygon):
        image = {"bytes": photo.read_bytes(), "path": None}
        return {"image": image, "question": "?", "answer": answer, "segmentation": polygon, "iscrowd": 0}

    data = tmp_path / "refcoco" / "data"
    data.parent.mkdir()
    write_parquet(data / "val-00000-of-00002.parquet", [row(["red", "small", ""], box(4.0, 6, 24, 16))])
    write_parquet(data / "val-00001-of-00002.parquet", [row(["blue"], box(30.0, 20, 60, 40))])
    write_parquet(data / "testA-00000-of-00001.parquet", [row(["other"], box(0.0, 0, 5, 5))])
    assert areas(data.parent, "val") == [("red", 200), ("small", 200), ("blue", 600)]
    whole = open_split(DataConfig(data=tmp_path), None)
    assert whole.image_count == 1
    assert [e.id for e, _ in samples_of(whole)] == ["testA_1_0", "val_1_0", "val_1_1", "val_2_0"]
    (data / "val-00001-of-00002.parquet").write_bytes(b"PAR1 cut short")
    with pytest.raises(InputError, match=r"00002\.parquet cannot be read"):
        areas(data.parent, "val")


@pytest.mark.parametrize(
    ("name", "content", "seems"),
    [
        ("a.zip", b"PK\3\4abc", "an archive"),
        ("a.xml", b'<?xml version="1.0"?>\n<annotations>', "CVAT's XML"),
        ("a.txt", b"0 0.1 0.2 0.3 0.4 0.5 0.6\n", "YOLO's labels"),
        ("data.yaml", b"train: ../train\nnames: [a]\n", "a YOLO dataset"),
        ("a.json", [{"annotations": [{"completed_by": 1}]}], "Label Studio's JSON"),
        ("a.json", {"images": [], "annotations": [{"caption": "a"}]}, "captions"),
        ("a.json", {"version": 1, "objects": []}, "JSON with the keys version, objects"),
        ("a.jsonl", {"file": "a.png", "phrase": "it"}, "JSON with the keys file, phrase"),
        ("a.csv", b"file;phrase\r\na.png;it", "a table with the columns file, phrase"),
        ("a.csv", "image,text,mask".encode("utf-16"), "UTF-16 text"),
        ("a.parquet", None, "a Parquet table with the columns image, label"),
    ],
)
def test_anything_else_is_told_what_it_seems_to_be(tmp_path, name, content, seems):
    if content is None:
        write_parquet(tmp_path / name, [{"image": "a.png", "label": 1}])
    elif isinstance(content, bytes):
        (tmp_path / name).write_bytes(content)
    else:
        write_json(tmp_path / name, content)
    for path in (tmp_path / name, tmp_path):
        with pytest.raises(InputError, match=f"{name} seems to be {seems}.* reads COCO instances"):
            areas(path)


def test_a_folder_of_images_alone(tmp_path):
    with pytest.raises(InputError, match="holds 1 image and no annotations"):
        areas(tmp_path)
