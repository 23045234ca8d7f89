import numpy as np
import pytest

from refseg_fast.data import masks
from refseg_fast.data.datasets import DataConfig, open_split
from refseg_fast.text.mirroring import can_be_mirrored, mirrored
from tests.datasets import box, samples_of, write_coco

LEFT, RIGHT = [box(2, 10, 12, 20)], [box(40, 10, 62, 40)]
NAMES = ["dog", "cat", "traffic light"]


def made(file):
    return [
        (e, scene) for e, scene in samples_of(open_split(DataConfig(data=file), None, made=True)) if e.made
    ]


def named_by(text, objects):
    """The objects that the phrase is true of: by their centroids, and by the edge that it speaks of."""
    pixels = [np.nonzero(mask) for mask in objects]
    for word, axis, sign in [("left", 1, -1), ("right", 1, 1), ("top", 0, -1), ("bottom", 0, 1)]:
        if word in text.replace("light", ""):
            return {
                int(np.argmax([reading(sign * p[axis]) for p in pixels])) for reading in (np.mean, np.max)
            }
    if "middle" in text:
        assert len(objects) == 3
        return {int(np.argsort([p[1].mean() for p in pixels])[1])}
    return {int((np.argmin if "smallest" in text else np.argmax)([len(p[0]) for p in pixels]))}


def test_every_made_phrase_is_true_and_stays_true_in_the_mirror(tmp_path):
    rng, photos = np.random.default_rng(0), []
    for _ in range(150):
        corners = rng.uniform(0, [44, 30], (rng.integers(1, 6), 2))
        triangles = [(corner + rng.uniform(0, 20, (3, 2))).ravel().tolist() for corner in corners]
        photos.append([(NAMES[rng.choice(3, p=[0.6, 0.3, 0.1])], [triangle]) for triangle in triangles])
    file, kinds = write_coco(tmp_path / "a.json", photos), []
    for expression, scene in made(file):
        polygons = [p for name, p in photos[int(expression.id.split("_")[0])] if name in expression.text]
        objects = [masks.decode(masks.from_segmentation(p, (48, 64)), (48, 64)) for p in polygons]
        mask = scene.mask(expression.object)
        kinds.append(expression.kind)
        if expression.no_target:
            assert not objects and not mask.any() and expression.text in NAMES
            continue
        (index,) = named_by(expression.text, objects)
        assert np.array_equal(mask, objects[index])
        if can_be_mirrored([e.sentence.words for e in scene.expressions]):
            assert named_by(mirrored(expression.sentence).text, [o[:, ::-1] for o in objects]) == {index}
            kinds.append("mirrored")
    assert min(map(kinds.count, ["position", "size", "absent", "mirrored"])) >= 20
    real = open_split(DataConfig(data=file), None)
    assert not any(e.made for e, _ in samples_of(real))
    assert len(kinds) - kinds.count("mirrored") <= real.expression_count


def test_made_phrases_never_outnumber_the_names(tmp_path):
    assert len(made(write_coco(tmp_path / "a.json", [[("dog", LEFT), ("dog", RIGHT)]] * 5))) == 5


@pytest.mark.parametrize(
    "third",
    [
        ("dog", [box(0, 30, 9, 40)], {"iscrowd": 1}),
        ("dog", [], {"bbox": [0, 30, 9, 10]}),
        ("black dog", LEFT),
        ("the animal on the left", LEFT),
        ("linke Hand", LEFT),
    ],
)
def test_nothing_is_made_where_another_object_may_be_meant(tmp_path, third):
    assert not made(write_coco(tmp_path / "a.json", [[("dog", LEFT), ("dog", RIGHT), third]]))


@pytest.mark.parametrize(
    ("other", "absent"),
    [
        (("cat", LEFT), ["dog"]),
        (("black dog", LEFT), []),
        (("dog", LEFT, {"iscrowd": 1}), []),
        (("dog", [box(9.1, 9.1, 9.2, 9.2)]), []),
    ],
)
def test_a_category_is_absent_only_without_any_trace(tmp_path, other, absent):
    file = write_coco(tmp_path / "a.json", [[("tree", RIGHT), other], [("tree", RIGHT), ("dog", LEFT)]])
    assert [e.text for e, _ in made(file)] == absent


def test_a_supercategory_is_present_with_its_members(tmp_path):
    file = write_coco(tmp_path / "a.json", [[("car", LEFT)], [("vehicle", LEFT), ("car", RIGHT)]])
    assert [e.text for e, _ in made(file)] == ["vehicle"]
    file.write_text(file.read_text().replace('"name": "car"', '"name": "car", "supercategory": "vehicle"'))
    assert not made(file)
