import json
import shutil

import numpy as np
import pytest
from PIL import Image
from pycocotools import mask as coco_masks
from pycocotools.coco import COCO

from refseg_fast.data import masks
from refseg_fast.data.datasets import DataConfig, open_split
from refseg_fast.errors import InputError
from tests.datasets import areas, box, samples_of, write_coco, write_json

SMALL, LARGE = [box(4, 6, 24, 16)], [box(30, 20, 60, 40)]
TWO = [("red block", SMALL), ("blue block", LARGE)]
RIGHT = [("red block", 200), ("blue block", 600)]


def rle(polygons):
    return {"size": [48, 64], "counts": coco_masks.frPyObjects(polygons, 48, 64)[0]["counts"].decode()}


def edited(file, change):
    coco = json.loads(file.read_text())
    change(coco)
    return write_json(file, coco)


@pytest.mark.parametrize(
    ("file", "images"),
    [
        ("instances.json", "images"),
        ("_annotations.coco.json", "."),
        ("annotations/instances_default.json", "images/default"),
        ("annotations/instances_default.json", "images"),
        ("annotations/instances_train2017.json", "train2017"),
        ("labels.json", "data"),
        ("export.json", "somewhere/else"),
    ],
)
def test_the_images_are_found_from_the_folder_and_from_the_file(tmp_path, file, images):
    write_coco(tmp_path / file, [TWO], tmp_path / images)
    assert areas(tmp_path) == areas(tmp_path / file) == RIGHT


@pytest.mark.parametrize("written", ["C:\\Users\\me\\0.png", "/data/upload/7/0.png", "images\\0.png"])
def test_image_names_with_another_machine_s_folders(tmp_path, written):
    file = write_coco(tmp_path / "result.json", [TWO], tmp_path / "images")
    assert areas(edited(file, lambda coco: coco["images"][0].update(file_name=written))) == RIGHT


def test_two_folders_with_the_same_names_are_not_guessed_between(tmp_path):
    write_coco(tmp_path / "export.json", [TWO], tmp_path / "photos")
    shutil.copytree(tmp_path / "photos", tmp_path / "drawn")
    with pytest.raises(InputError, match=r"both .*drawn and .*photos hold 0\.png"):
        areas(tmp_path)


@pytest.mark.parametrize(
    ("file", "images", "names"),
    [
        ("{}/_annotations.coco.json", "{}", ("train", "valid", "test")),
        ("annotations/instances_{}.json", "images/{}", ("Train", "Validation", "Test")),
        ("{}/labels.json", "images/{}", ("train", "val", "test")),
        ("pets_{}_v2.json", "photos/{}", ("train", "val", "test")),
        ("annotations/instances_{}.json", "{}", ("train2017", "val2017", "test2017")),
    ],
)
def test_splits_whose_images_have_the_same_names(tmp_path, file, images, names):
    for seed, name in enumerate(names):
        write_coco(tmp_path / file.format(name), [[(name, SMALL)]], tmp_path / images.format(name), seed)
    for split, name in zip(("train", "val", "test"), names, strict=True):
        ((expression, scene),) = samples_of(open_split(DataConfig(data=tmp_path), split))
        assert (expression.text, scene.name) == (name, str(tmp_path / images.format(name) / "0.png"))
    assert len({e.id for e, _ in samples_of(open_split(DataConfig(data=tmp_path), None))}) == 3


def test_coco_s_other_files_are_passed_over_and_rivals_are_named(tmp_path):
    file = write_coco(tmp_path / "annotations" / "instances_val2017.json", [TWO], tmp_path / "val2017")
    shutil.copy(file, file.with_name("person_keypoints_val2017.json"))
    write_json(file.with_name("captions_val2017.json"), {"images": [], "annotations": [{"caption": "a"}]})
    assert areas(tmp_path, "validation") == RIGHT
    shutil.copy(file, file.with_name("instances_val2017 copy.json"))
    with pytest.raises(InputError, match=r"holds both .*: give --data the file that you mean"):
        areas(tmp_path)


def test_a_name_means_all_its_objects_and_its_crowds_are_ignored(tmp_path):
    crowd = {"iscrowd": 1}
    objects = [("dog", SMALL), ("Dog", LARGE), ("dog", rle([box(0, 0, 14, 20)]), crowd)]
    file = write_coco(
        tmp_path / "a.json", [[*objects, ("sheep", rle(LARGE), crowd), ("fire_hydrant", SMALL)], []]
    )
    assert areas(file) == [("dog", 800, 280 - 100), ("fire hydrant", 200)]
    split = open_split(DataConfig(data=file), None)
    assert split.ignores_pixels and split.scene(0).expressions[1].columns == {"category": "fire_hydrant"}
    assert split.notes == ["2 crowds are ignored", "1 image has no object, and is left out"]


@pytest.mark.parametrize(("is_crowd", "found"), [(False, [("dog", 800)]), (True, [("dog", 200, 600)])])
def test_cvat_s_brush_masks_are_no_crowds(tmp_path, is_crowd, found):
    keys = {"iscrowd": 1, "attributes": {"occluded": False} | ({"is_crowd": True} if is_crowd else {})}
    assert areas(write_coco(tmp_path / "a.json", [[("dog", SMALL), ("dog", rle(LARGE), keys)]])) == found


def test_a_box_among_masks_is_ignored_and_boxes_alone_are_refused(tmp_path):
    boxed = ("dog", [], {"bbox": [30, 20, 30, 20]})
    assert areas(write_coco(tmp_path / "a.json", [[("dog", SMALL), boxed]])) == [("dog", 200, 600)]
    with pytest.raises(InputError, match="boxes, not masks"):
        areas(write_coco(tmp_path / "a.json", [[boxed]]))


def test_a_name_that_covers_no_pixel_is_not_taught_as_absent(tmp_path):
    file = write_coco(tmp_path / "a.json", [[*TWO, ("speck", [box(9.1, 9.1, 9.2, 9.2)])]])
    assert areas(file) == RIGHT


@pytest.mark.parametrize(
    "polygons", [[[4, 6], [24, 6], [24, 16], [4, 16]], [[[4, 6], [24, 6], [24, 16], [4, 16]]]]
)
def test_polygons_as_points(tmp_path, polygons):
    assert areas(write_coco(tmp_path / "a.json", [[("dog", polygons)]])) == [("dog", 200)]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda coco: coco.pop("categories"), "'categories' is missing"),
        (lambda coco: coco["annotations"][0].update(image_id=9), "names image 9, which is not listed"),
        (
            lambda coco: coco["images"].append(coco["images"][0] | {"file_name": "b"}),
            "two images have the id 0",
        ),
        (lambda coco: coco["images"][0].update(file_name="gone.png"), "has no images such as gone.png"),
        (lambda coco: coco["images"][0].update(width=20), "its annotations are for 20×48"),
        (
            lambda coco: coco["annotations"][0].update(segmentation=[[0.1, 0.1, 0.9, 0.1, 0.9, 1]]),
            "from 0 to 1",
        ),
        (
            lambda coco: coco["annotations"][0].update(segmentation=[["a"] * 6]),
            "image 0, dog: the segmentation",
        ),
    ],
)
def test_mistakes_are_named(tmp_path, change, message):
    with pytest.raises(InputError, match=message):
        areas(edited(write_coco(tmp_path / "a.json", [[("dog", SMALL)]]), change))


@pytest.mark.parametrize("tool_turned_it", [True, False])
def test_a_turned_photo_is_shown_as_the_tool_showed_it(tmp_path, tool_turned_it):
    file = write_coco(tmp_path / "a.json", [[("dog", SMALL)]])
    shown = masks.decode(rle(SMALL)["counts"], (48, 64)) * 255
    exif = Image.Exif()
    exif[274] = 6
    Image.fromarray(np.rot90(shown) if tool_turned_it else shown).save(tmp_path / "0.png", exif=exif)
    scene = open_split(DataConfig(data=file), None).scene(0)
    assert np.array_equal(scene.image()[..., 0], scene.mask(0) * 255)


def test_the_held_out_photos_stay_when_the_folder_is_renamed(tmp_path):
    write_coco(tmp_path / "here" / "a.json", [TWO] * 20)
    before = open_split(DataConfig(data=tmp_path / "here"), "val")
    (tmp_path / "here").rename(tmp_path / "shapes")
    after = open_split(DataConfig(data=tmp_path / "shapes"), "val")
    assert (before.image_count, before.fingerprint) == (2, after.fingerprint)
    assert (
        open_split(DataConfig(data=tmp_path / "shapes" / "a.json"), "val").fingerprint == before.fingerprint
    )
    assert after.dataset != "shapes"


def test_roboflow_s_versions_of_a_photo_stay_on_one_side(tmp_path):
    def rename(coco):
        for image in coco["images"]:
            image["file_name"] = f"photo{image['id'] // 3}_png.rf.{image['id']:032x}.png"
            (file.parent / f"{image['id']}.png").rename(file.parent / image["file_name"])

    file = write_coco(tmp_path / "train" / "_annotations.coco.json", [TWO] * 30)
    edited(file, rename)
    names = [scene.name for _, scene in samples_of(open_split(DataConfig(data=tmp_path), "val"))]
    assert len(set(names)) == 3 and len({name.partition(".rf.")[0] for name in names}) == 1


def test_real_masks_equal_pycocotools(shared_data):
    instances = COCO(shared_data / "coco" / "instances.json")
    samples = samples_of(open_split(DataConfig(data=shared_data / "coco"), "val"))
    for expression, scene in samples:
        image, category = map(int, expression.id.split("_"))
        drawn = np.zeros((2, *scene.mask(expression.object).shape), np.uint8)
        for entry in instances.loadAnns(instances.getAnnIds(image, category)):
            drawn[entry["iscrowd"]] |= instances.annToMask(entry)
        ignored = scene.ignore(expression.object)
        assert expression.text == instances.cats[category]["name"]
        assert np.array_equal(scene.mask(expression.object), drawn[0])
        assert np.array_equal(0 * drawn[0] if ignored is None else ignored, drawn[1] > drawn[0])
    assert len(samples) > 200
