import json
import pickle

import numpy as np
import pytest
import scipy.io
from PIL import Image
from pycocotools import mask as coco
from pycocotools.coco import COCO

from refseg_fast.data import cache
from refseg_fast.data.datasets import DataConfig, open_split
from refseg_fast.errors import InputError
from refseg_fast.text import parsers
from tests.datasets import box, write_refer
from tests.launch import parse_config

SQUARE = [box(2, 2, 12, 12)]


def opened(root, split="train", parser=parsers.RULES, **options):
    return open_split(DataConfig(data=str(root), **options), split, parser)


def rle(top, bottom):
    mask = np.zeros((20, 30), np.uint8, order="F")
    mask[top:bottom] = 1
    return {"size": [20, 30], "counts": coco.encode(mask)["counts"].decode()}


@pytest.mark.parametrize(
    ("segmentation", "area"),
    [
        ([box(0, 0, 10, 10), box(5, 0, 15, 10)], 150),  # Overlapping parts: their union.
        ([[1, 1, 9, 9], box(0, 0, 10, 10)], 100),  # Two points are no box.
        ({"size": [20, 30], "counts": [40, 60, 500]}, 60),
        ([rle(0, 4), rle(2, 6)], 180),
    ],
)
def test_each_form_of_segmentation(tmp_path, segmentation, area):
    mask = opened(write_refer(tmp_path, [(1, "train", segmentation, ["it"])])).scene(0).mask(0)
    assert (mask.shape, mask.sum(), mask.max()) == ((20, 30), area, 1)


def test_shared_annotations_and_refs_without_sentences(tmp_path):
    refs = [
        (1, "train", SQUARE, ["left cat", " "]),
        (1, "train", SQUARE, ["a b c d"]),
        (2, "train", SQUARE, []),
    ]
    split = opened(write_refer(tmp_path, refs))
    assert [(e.id, e.text) for e in split.scene(0).expressions] == [("0", "left cat"), ("2", "a b c d")]
    assert split.report(3) == (
        "refcoco train: 1 image, 2 expressions; 1 blank expression left out; "
        "1 object with no expression left out; 1 expression cut to 3 words"
    )


@pytest.mark.parametrize("folder", ["images/train2014", "train2014"])
def test_other_image_folders(tmp_path, folder):
    assert opened(write_refer(tmp_path, [(1, "train", SQUARE, ["it"])], folder=folder)).scene(
        0
    ).image().shape == (20, 30, 3)


def test_refclef_splits_that_name_several_test_sets(tmp_path):
    refs = [
        (number, split, SQUARE, ["it"]) for number, split in enumerate(["testAB", "testA", "testC", "val"])
    ]
    write_refer(tmp_path, refs, dataset="refclef", folder="images/saiapr_tc-12")
    assert [opened(tmp_path, split).image_count for split in ("testA", "testB", "testC", "test")] == [
        2,
        1,
        1,
        3,
    ]


def test_unknown_split_and_partition_list_what_exists(tmp_path):
    write_refer(
        tmp_path,
        [(1, "train", SQUARE, ["it"]), (1, "val", SQUARE, ["it"])],
        dataset="refcocog",
        partition="google",
    )
    with pytest.raises(InputError, match=r"those that exist \(google\)"):
        opened(tmp_path)
    with pytest.raises(
        InputError, match=r"refcocog \(google\) has no split 'test': its splits are train, trainval, val"
    ):
        opened(tmp_path, "test", split_by="google")
    train, val = (opened(tmp_path, split, split_by="google") for split in ("train", "val"))
    assert train.image_keys == val.image_keys


def test_a_pickle_runs_no_code(tmp_path):
    class Touch:
        def __reduce__(self):
            return open, (str(tmp_path / "touched"), "w")

    write_refer(tmp_path, [(1, "train", SQUARE, ["it"])])
    (tmp_path / "refcoco" / "refs(unc).p").write_bytes(pickle.dumps([Touch()]))
    with pytest.raises(InputError, match="plain data only"):
        opened(tmp_path)
    assert not (tmp_path / "touched").exists()


def test_a_damaged_pickle_is_named_in_one_line(tmp_path):
    write_refer(tmp_path, [(1, "train", SQUARE, ["it"])])
    (tmp_path / "refcoco" / "refs(unc).p").write_bytes(b"P1\n.")
    with pytest.raises(InputError, match=r"refs\(unc\)\.p cannot be read \(.*\): fetch it again"):
        opened(tmp_path)


def test_broken_files_are_counted_and_named_up_front(tmp_path):
    noise = np.random.default_rng(0).integers(256, size=(64, 64, 3), dtype=np.uint8)
    write_refer(
        tmp_path,
        [(n, "train", SQUARE, ["a", "b"]) for n in range(3)],
        folder="train2014",
        picture=lambda _: noise,
    )
    assert opened(tmp_path).image_count == 3
    cut = tmp_path / "train2014" / "2.jpg"
    cut.write_bytes(cut.read_bytes()[:-900])
    with pytest.raises(InputError, match=r"(?s)1 missing or broken.*2\.jpg cannot be read"):
        opened(tmp_path)
    (tmp_path / "train2014" / "1.jpg").unlink()
    with pytest.raises(InputError, match=r"(?s)2 missing or broken.*1\.jpg is missing"):
        opened(tmp_path)
    assert "1 image, 2 expressions; 4 expressions left out" in opened(tmp_path, skip_broken=True).report(20)


def test_prepared_once_outside_the_dataset_and_again_after_a_change(tmp_path, monkeypatch):
    write_refer(tmp_path, [(1, "train", SQUARE, ["old"])])
    files = set(tmp_path.rglob("*"))
    first = opened(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(cache, "prepare", None)
        assert opened(tmp_path).words == ["old"]
    assert set(tmp_path.rglob("*")) == files
    first.file.write_bytes(b"damaged")
    assert opened(tmp_path).words == ["old"]
    write_refer(tmp_path, [(1, "train", SQUARE, ["newer"])])
    assert opened(tmp_path).words == ["newer"]


@pytest.mark.parametrize("segmentation", [[box(4, 8, 24, 16)], "rle"])
def test_masks_are_scaled_from_the_frame_that_the_json_gives(tmp_path, segmentation):
    if segmentation == "rle":
        segmentation = coco.frPyObjects([box(4, 8, 24, 16)], 48, 64)[0]
        segmentation["counts"] = segmentation["counts"].decode()
    write_refer(
        tmp_path,
        [(1, "train", segmentation, ["it"])],
        folder="train2014",
        picture=lambda _: np.zeros((48, 64), np.uint8),
    )
    Image.new("RGB", (48, 36)).save(tmp_path / "train2014" / "1.jpg")
    split = opened(tmp_path)
    assert split.scene(0).mask(0)[6:12, 3:18].sum() == split.scene(0).mask(0).sum() == 90
    assert split.notes == ["1 mask is scaled to an image file of another size"]
    Image.new("RGB", (48, 64)).save(tmp_path / "train2014" / "1.jpg")
    with pytest.raises(InputError, match=r"1\.jpg is 48×64, and its annotations are for 64×48"):
        opened(tmp_path)


@pytest.mark.parametrize("inner", [".", "referit"])
def test_referit(tmp_path, inner):
    (tmp_path / inner / "images").mkdir(parents=True)
    (tmp_path / inner / "mask").mkdir()
    Image.new("RGB", (30, 20), "red").save(tmp_path / inner / "images" / "7.jpg", "GIF")
    labels = np.full((20, 30), -1)
    labels[:5] = 0
    scipy.io.savemat(tmp_path / inner / "mask" / "7_2.mat", {"segimg_t": labels})
    (tmp_path / "referit_query_test.json").write_text(json.dumps({"7_2": ["Sky", "el cielo azul ñ"]}))
    scene = opened(tmp_path, "test").scene(0)
    assert np.array_equal(scene.mask(0), labels == 0)
    assert scene.image()[0, 0].tolist() == [255, 0, 0]
    assert [e.sentence.words[-1] for e in scene.expressions] == ["sky", "ñ"]
    with pytest.raises(InputError, match="its splits are test"):
        opened(tmp_path, "val")
    for name in ("train", "val"):
        (tmp_path / f"referit_query_{name}.json").write_text(json.dumps({"7_2": [name]}))
    assert opened(tmp_path, "TrainVal").words == ["train", "val"]
    flags = ["--model", "lscm", "--preset", "paper", "--data", tmp_path]
    assert parse_config(flags).run.train_split == "trainval"


def test_a_missing_parser_names_its_command(tmp_path, monkeypatch):
    def missing(*_, **__):
        raise OSError

    monkeypatch.setattr("spacy.load", missing)
    parsers.spacy_pipeline.cache_clear()
    with pytest.raises(InputError, match="python -m spacy download en_core_web_sm"):
        opened(write_refer(tmp_path, [(1, "train", SQUARE, ["it"])]), parser=parsers.TREES)


def test_spacy_trees(tmp_path, tree_parser):
    split = opened(write_refer(tmp_path, [(1, "train", SQUARE, ["the dog on the left"])]), parser=tree_parser)
    assert split.scene(0).expressions[0].sentence.parents == [1, 1, 1, 4, 2]


@pytest.mark.parametrize(
    ("dataset", "name", "counts"),
    [
        ("refcoco", "train", (557, 1493)),
        ("refcoco", "val", (76, 250)),
        ("refcoco+", "testA", (47, 148)),
        ("refcocog", "val", (36, 81)),
    ],
)
def test_real_sample_against_pycocotools(shared_data, dataset, name, counts):
    split = opened(shared_data / "refer", name, parsers.TOKENS, dataset=dataset)
    assert (split.image_count, split.expression_count) == counts
    instances = COCO(shared_data / "refer" / dataset / "instances.json")
    refs = pickle.loads((shared_data / "refer" / dataset / f"refs({split.partition}).p").read_bytes())
    annotations = {str(s["sent_id"]): instances.anns[ref["ann_id"]] for ref in refs for s in ref["sentences"]}
    for scene in map(split.scene, range(split.image_count)):
        expression = scene.expressions[-1]
        assert np.array_equal(scene.mask(expression.object), instances.annToMask(annotations[expression.id]))
