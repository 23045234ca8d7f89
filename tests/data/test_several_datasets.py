import shutil

import numpy as np
import pytest

from refseg_fast.data.datasets import DataConfig, open_split
from refseg_fast.data.run_splits import open_run_splits
from refseg_fast.errors import InputError
from tests.datasets import box, samples_of, write_coco, write_lines, write_photo, write_refer

DOGS = [("dog", [box(2, 10, 12, 20)]), ("dog", [box(40, 10, 62, 40)])]


def write_table(folder, **seeds):
    lines = [
        {"image": write_photo(folder / f"{seed}.png", seed).name, "split": split}
        | {"text": [f"{split} one", "it"], "mask": box(0, 0, 5, 5)}
        for split in seeds
        for seed in seeds[split]
    ]
    return write_lines(folder / "data.jsonl", lines)


def opened(*paths, names=("train", "val"), **options):
    return open_run_splits(DataConfig(data=list(paths), **options), names, "rules", "by_content", 20)


def test_two_datasets_are_one_and_only_training_has_made_phrases(tmp_path):
    paths = (
        write_table(tmp_path / "a", train=[100, 101], val=[102]),
        write_coco(tmp_path / "b.json", [DOGS] * 10),
    )
    train, val, _ = opened(*paths)
    assert (train.image_count, train.expression_count, val.image_count, val.expression_count) == (
        11,
        22,
        2,
        3,
    )
    expressions = [e for e, _ in samples_of(train)]
    assert sum(e.made for e in expressions) == 9 and not any(e.made for e, _ in samples_of(val))
    assert train.expression_objects.tolist() == [0, 0, 1, 1, *range(2, 20)]
    assert len({e.id for e in expressions}) == 22
    assert {word for e in expressions for word in e.sentence.words} == set(train.words)
    assert [e.columns["source"] for e, _ in samples_of(val)] == ["data.jsonl", "data.jsonl", "b.json"]
    assert open_split(DataConfig(data=list(paths)), "val").fingerprint == val.fingerprint


def test_photos_that_another_dataset_validates_on_are_counted_and_not_trained_on(tmp_path):
    first = write_table(tmp_path / "a", train=[0, 1, 2], val=[3, 4, 5])
    second = write_table(tmp_path / "b", train=[3, 4, 6], val=[0, 7]).rename(tmp_path / "b" / "b.jsonl")
    train, val, lines = opened(first, second)
    assert [line for line in lines if "also" in line] == [
        "1 of the 2 images of b.jsonl val are also in data.jsonl train, and are left out of training",
        "2 of the 3 images of data.jsonl val are also in b.jsonl train, and are left out of training",
    ]
    assert [train.scene(n).name[-5:] for n in range(train.image_count)] == ["1.png", "2.png", "6.png"]
    assert (val.image_count, val.count_among(train.known_by)) == (5, 0)
    assert np.array_equal(train.expression_objects, [0, 0, 1, 1, 2, 2])


def test_a_dataset_without_the_validation_split_is_only_trained_on(tmp_path):
    first, second = (
        write_table(tmp_path / "a", train=[100], dev=[101]),
        write_table(tmp_path / "b", train=[102]),
    )
    train, val, lines = opened(
        first, second, write_coco(tmp_path / "c.json", [DOGS] * 10), names=("train", "dev")
    )
    assert (train.image_count, val.image_count) == (12, 1)
    assert "c.json has no dev, and is only trained on" in lines
    with pytest.raises(
        InputError, match=r"no split 'val': its splits are dev, train; .* its splits are train"
    ):
        opened(first, second)
    with pytest.raises(InputError, match="no split 'train'"):
        opened(first, write_table(tmp_path / "d", val=[103]))


def test_a_dataset_twice_is_refused(tmp_path):
    file = write_table(tmp_path / "a", train=[0], val=[1])
    with pytest.raises(InputError, match="the same dataset twice"):
        opened(file, shutil.copytree(file.parent, tmp_path / "copy"))


def test_dataset_and_split_by_go_to_the_paths_that_have_them(tmp_path):
    refs = [(1, "train", [box(0, 0, 5, 5)], ["it"]), (2, "val", [box(0, 0, 5, 5)], ["it"])]
    write_refer(tmp_path / "refer", refs)
    root = write_refer(tmp_path / "refer", refs, dataset="refcocog", partition="google")
    table = write_table(tmp_path / "a", train=[0])
    parts = opened(table, root, dataset="refcocog", split_by="google").train.parts
    assert [(part.dataset, part.partition) for part in parts] == [
        ("data.jsonl", None),
        ("refcocog", "google"),
    ]
    with pytest.raises(InputError, match="--dataset refclef fits no path"):
        opened(table, root, dataset="refclef")
