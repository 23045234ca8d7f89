import hashlib

import pytest
from PIL import Image

from refseg_fast.data.datasets import DataConfig, open_split
from refseg_fast.errors import InputError
from tests.datasets import box, write_lines


def write(folder, copies=1, extra=lambda number: {}):
    lines = []
    for number in range(20):
        for copy, ending in enumerate(["png", "png", "bmp"][:copies]):
            name = f"{number}-{copy}.{ending}"
            Image.new("RGB", (9, 9), (number, 0, 0)).save(folder / name)
            lines.append({"image": name, "text": f"it {copy}", "mask": box(0, 0, 5, 5)} | extra(number))
    return write_lines(folder / "data.jsonl", lines)


def opened(file, split, division="by_content"):
    return open_split(DataConfig(data=str(file)), split, "rules", division)


def names(split):
    return {split.scene(index).name.rpartition("/")[2] for index in range(split.image_count)}


def test_a_file_without_splits_whole_and_divided(tmp_path):
    file = write(tmp_path)
    whole, val = opened(file, "val", "whole"), opened(file, "val")
    assert (whole.image_count, opened(file, "train").image_count, val.image_count) == (20, 18, 2)
    assert (whole.division, val.division) == ("whole", "by_content")
    assert opened(file, "val", "whole").image_count == 20
    file.write_text("".join(file.read_text().splitlines(keepends=True)[::-1]))
    assert names(opened(file, "val")) == names(val) == names(opened(file, "val", "by_name"))


def test_copies_stay_on_one_side(tmp_path):
    file = write(tmp_path, copies=3)
    train, val = opened(file, "train"), opened(file, "val")
    assert (train.image_count, val.image_count, val.count_among(train.known_by)) == (54, 6, 0)


@pytest.mark.parametrize("ending", ["jpg", "png"])
def test_a_jpeg_with_a_comment_or_saved_as_a_png_is_a_copy(tmp_path, ending):
    photo, copy = Image.linear_gradient("L"), tmp_path / f"copy.{ending}"
    photo.save(tmp_path / "photo.jpg")
    (photo if ending == "jpg" else Image.open(tmp_path / "photo.jpg")).save(copy, comment="a copy")
    lines = [{"image": name, "text": "it", "mask": box(0, 0, 5, 5)} for name in ("photo.jpg", copy.name)]
    with pytest.raises(InputError, match="has one image"):
        opened(write_lines(tmp_path / "data.jsonl", lines), "train")


def test_the_first_release_s_rule_is_kept_for_its_runs(tmp_path):
    file = write(tmp_path, copies=3, extra=lambda _: {"Split": "test"})
    ranked = sorted(
        (path.name for path in tmp_path.glob("*-*")),
        key=lambda name: int.from_bytes(hashlib.sha256(name.encode()).digest()[:8], signed=True),
    )
    train, val = opened(file, "train", "by_name"), opened(file, "val", "by_name")
    assert names(val) == set(ranked[:6])
    assert val.count_among(train.known_by) == 6


def test_letter_case_and_spaces_in_a_split_change_nothing(tmp_path):
    spellings = [{"split": "train"}, {"Split": "Train "}, {" SPLIT": "test A"}, {"split": "testA"}]
    file = write(tmp_path, extra=lambda number: spellings[number % 4])
    for name in ("train", "TRAIN", "testA", "testa"):
        split = opened(file, name, "whole")
        assert (split.image_count, split.division) == (10, None)


@pytest.mark.parametrize("key", ["spilt", "splits", "split_name", "Subset", "partition"])
def test_another_name_for_the_split_is_named(tmp_path, key):
    with pytest.raises(InputError, match=f'line 1: "{key}" seems to mean "split"'):
        opened(write(tmp_path, extra=lambda _: {key: "test"}), "train")


@pytest.mark.parametrize("other", ["train2", "trainval", "pretrain", "test"])
def test_a_split_of_its_own_is_counted(tmp_path, other):
    file = write(tmp_path, extra=lambda number: {"split": other if number < 3 else "train"})
    assert opened(file, "train").notes == [f"3 lines are in split {other!r}"]
