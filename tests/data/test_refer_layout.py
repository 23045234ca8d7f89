"""Datasets that follow RefCOCO's layout under other names."""

import pickle

import pytest

from refseg_fast.data.datasets import DataConfig, open_split
from tests.datasets import areas, box, samples_of, write_coco, write_json

OBJECTS = [
    ("block", [box(4, 6, 24, 16)]),
    ("ball", [box(30, 20, 60, 40)]),
    ("block", [box(0, 0, 3, 3)], {"iscrowd": 1}),
]


def write(root, refs_file, targets, images="images/train2014", photos=1):
    write_coco((root / refs_file).with_name("instances.json"), [OBJECTS] * photos, root / images)
    refs = [
        {"ref_id": n, "image_id": n % photos, "ann_id": ids, "split": "validation"}
        | {"sentences": [{"sent_id": 0, "sent": str(n)}]}
        for n, ids in enumerate(targets)
    ]
    if refs_file.endswith(".json"):
        return write_json(root / refs_file, refs)
    (root / refs_file).write_bytes(pickle.dumps(refs))
    return root / refs_file


def test_several_targets_and_none(tmp_path):
    write(tmp_path, "grefcoco/grefs(unc).json", [[0], [0, 1, 2], [-1], [], 2])
    assert [area for _, area in areas(tmp_path, "val")] == [200, 800, 0, 0, 9]
    split = open_split(DataConfig(data=tmp_path), "val")
    expressions = [e for e, _ in samples_of(split)]
    assert [e.no_target for e in expressions] == [False, False, True, True, False]
    assert [e.columns.get("category") for e in expressions] == ["block", "ball, block", None, None, "block"]
    assert len({e.id for e in expressions}) == 5
    assert (split.dataset, split.partition, split.notes) == ("grefcoco", "unc", ["2 have no target"])


@pytest.mark.parametrize(
    ("refs_file", "images"),
    [
        ("rrsisd/refs(unc).p", "images/rrsisd/JPEGImages"),
        ("weeds/refs(ours).json", "weeds/images"),
        ("weeds/refs.json", "photos/2024"),
        ("refzom/Ref_ZOM.p", "refzom/train2014"),
    ],
)
def test_any_name_from_the_root_the_folder_or_the_refs_file(tmp_path, refs_file, images):
    file = write(tmp_path, refs_file, [0, 1], images)
    assert areas(tmp_path) == areas(file.parent) == areas(file) == [("0", 200), ("1", 600)]
    assert areas(tmp_path, dataset=file.parent.name.upper()) == areas(file)


def test_images_in_two_folders(tmp_path):
    write(tmp_path, "refzom/refs(final).p", [0, 4], photos=2)
    (tmp_path / "images" / "val2014").mkdir()
    (tmp_path / "images" / "train2014" / "1.png").rename(tmp_path / "images" / "val2014" / "1.png")
    assert areas(tmp_path) == [("0", 200), ("1", 600)]
