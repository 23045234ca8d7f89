import numpy as np
import pytest
from PIL import Image
from pycocotools import mask as coco

from refseg_fast.data import masks
from refseg_fast.data.datasets import DataConfig, open_split
from refseg_fast.data.formats import json_lines
from refseg_fast.errors import InputError
from refseg_fast.text import parsers
from tests.datasets import box, write_lines

MASK = np.zeros((20, 30), np.uint8)
MASK[2:10, 5:15] = 1
LINE = {"image": "photo.png", "text": "cat", "mask": "mask.png", "split": "train"}


def opened(file, split="train"):
    return open_split(DataConfig(data=str(file)), split, parsers.RULES)


def contents(split):
    scenes = map(split.scene, range(split.image_count))
    return [(e.text, scene.name, scene.mask(e.object).sum()) for scene in scenes for e in scene.expressions]


def palette(indices, colours, **info):
    picture = Image.fromarray(indices.astype(np.uint8))
    picture.putpalette([part for colour in colours for part in colour])
    picture.info |= info
    return picture


def coloured(labels, *colours):
    return Image.fromarray(np.array(colours, np.uint8)[labels])


@pytest.fixture
def dataset(tmp_path):
    Image.new("RGB", (30, 20)).save(tmp_path / "photo.png")

    def write(picture=None, **changes):
        (picture or Image.fromarray(MASK)).save(tmp_path / "mask.png")
        return write_lines(tmp_path / "data.jsonl", [LINE | {"mask": [box(0, 0, 5, 5)]}, LINE | changes])

    return write


def compressed(runs):
    return coco.frPyObjects({"size": [20, 30], "counts": runs}, 20, 30)["counts"].decode()


def with_empty_runs():
    return [100, 0, 2, 3, 0, 5, *[12, 8] * 9, 310, 0]


TWO_LABELS = MASK + 2 * np.roll(MASK, 10, 0)


@pytest.mark.parametrize(
    ("picture", "changes"),
    [
        (Image.fromarray(MASK), {}),
        (Image.fromarray(MASK * 255), {}),
        (Image.fromarray(MASK == 1), {}),
        (Image.fromarray(MASK * np.uint16(65535)), {}),
        (palette(MASK, [(0, 0, 0), (128, 0, 0)]), {}),
        (palette(1 - MASK, [(255, 255, 255), (0, 0, 0)]), {}),
        (palette(1 - MASK, [(0, 0, 0), (9, 9, 9)], transparency=1), {}),
        (coloured(MASK, (0, 0, 0), (0, 0, 1)), {}),
        (coloured(MASK, (0, 0, 0, 255), (255, 255, 255, 255)), {}),
        (coloured(MASK, (255, 255, 255, 0), (0, 0, 0, 255)), {}),
        (Image.fromarray(TWO_LABELS), {"mask_value": 1}),
        (Image.fromarray(TWO_LABELS), {"mask_value": 1.0}),
        (None, {"mask_value": float("nan")}),
        (Image.fromarray(1 - MASK), {"mask_value": 0}),
        (palette(TWO_LABELS, [(0, 0, 0), (128, 0, 0), (0, 128, 0)]), {"mask_value": 1}),
        (coloured(TWO_LABELS, (0, 0, 0), (128, 0, 0), (0, 128, 0)), {"mask_value": [128, 0, 0]}),
        (None, {"mask": [box(5, 2, 15, 10)]}),
        (None, {"mask": box(5, 2, 15, 10)}),
        (None, {"mask": {"size": [20, 30], "counts": masks.encode(MASK)}}),
        (None, {"mask": {"size": [20, 30], "counts": with_empty_runs()}}),
        (None, {"mask": {"size": [20, 30], "counts": compressed(with_empty_runs())}}),
        (Image.fromarray(TWO_LABELS), {"Mask Value": 1, "split": " TRAIN\u200b", "category": "test"}),
        (None, {"mask": ".\\mask.png", "image": "./photo.png"}),
    ],
)
def test_every_form_of_one_mask(dataset, picture, changes):
    assert np.array_equal(opened(dataset(picture, **changes)).scene(0).mask(1), MASK)


@pytest.mark.parametrize(
    ("picture", "changes", "message"),
    [
        (Image.fromarray(MASK.T), {}, "is 20×30, and its image 30×20"),
        (Image.fromarray(TWO_LABELS), {}, r"2 labels \(1, 2\): pick one with mask_value"),
        (coloured(MASK, (255, 255, 255), (255, 0, 0)), {}, r"2 labels \(\[255, 0, 0\], \[255, 255, 255\]\)"),
        (None, {"mask_value": 7}, "no pixel of mask_value 7"),
        (None, {"mask_value": "red"}, "whole number"),
        (None, {"mask": "gone.png"}, r"gone\.png is missing"),
        (None, {"mask": {"size": [20, 30], "counts": [5, 9999]}}, "valid RLE"),
        (None, {"mask": {"size": [20, 30], "counts": masks.encode(MASK[:, :20])}}, "valid RLE"),
        (None, {"mask": [[0, 0, 1e12, 0, 5, 5]]}, "neither COCO polygons"),
        (None, {"mask": [2, 3, 10, 10]}, "encloses no pixel"),
        (None, {"mask": [[0.1, 0.1, 0.9, 0.1, 0.9, 1]]}, "from 0 to 1"),
        (None, {"mask": [], "bbox": [5, 2, 10, 8]}, "boxes, not masks"),
        (None, {"mask": {"size": [20, 30], "counts": [0.5, 599.5]}}, "valid RLE"),
        (None, {"mask": [[0, 0, 1000, 1000] * 2000]}, "outline is over"),
        (None, {"mask": False}, "a file, polygons or an RLE"),
        (None, {"mask_vlaue": 1}, 'seems to mean "mask_value"'),
        *(
            (None, {"split": slip}, "seems to mean 'train'")
            for slip in ("trian", "Training", "train,", "tran")
        ),
        (None, {"mask": None}, 'no "mask"'),
        (None, {"text": ["cat", " ."]}, "blank"),
        (None, {"text": "a" * 3000}, "the limit is 2,000"),
        (None, {"split": None}, "give it on all or none"),
    ],
)
def test_mistakes_name_their_line(dataset, picture, changes, message):
    with pytest.raises(InputError, match=f"line 2: .*{message}"):
        opened(dataset(picture, **changes))


@pytest.mark.parametrize("name", ["photo.jpg", "photo.png", "photo.tiff", "photo.webp"])
def test_masks_go_with_the_image_as_displayed(dataset, tmp_path, name):
    file = dataset(image=name)
    exif = Image.Exif()
    exif[274] = 6
    Image.fromarray(np.rot90(MASK * 255)).save(tmp_path / name, exif=exif, quality=100)
    split = opened(file)
    scene = split.scene(split.image_count - 1)
    assert np.array_equal(scene.image()[..., 0] > 127, MASK)
    assert np.array_equal(scene.mask(scene.expressions[-1].object), MASK)


def test_byte_order_mark_crlf_and_blank_lines(own_data):
    untidy = own_data.with_name("untidy.jsonl")
    untidy.write_bytes(b"\xef\xbb\xbf\r\n" + own_data.read_bytes().replace(b"\n", b"\r\n \r\n"))
    assert contents(opened(untidy)) == contents(opened(own_data))


def test_a_split_without_any_mask_is_refused(dataset):
    file = write_lines(dataset(), [LINE | {"mask": []}] * 2)
    with pytest.raises(InputError, match=r"every mask .* is empty, as in an export of boxes"):
        opened(file)


def test_contradictions_are_counted_and_named(dataset, tmp_path):
    (tmp_path / "copy.png").write_bytes((tmp_path / "photo.png").read_bytes())
    (note,) = opened(dataset(image="copy.png", text="Cat.")).notes
    assert note.startswith('1 phrase has different masks in the same image, such as "cat"')
    assert "(data.jsonl, line 1 and data.jsonl, line 2): merge" in note
    assert not opened(write_lines(dataset(), [LINE, LINE | {"mask": box(5, 2, 15, 10)}])).notes


@pytest.mark.parametrize(
    ("size", "polygons", "is_percent"),
    [
        ((640, 480), [box(10.2, 20.7, 60.1, 90.3)], True),
        ((640, 480), [box(10, 20, 60, 90), box(5, 5, 30, 30), box(50, 40, 95, 80)], True),
        ((64, 48), [box(10.2, 20.7, 60.1, 90.3)], True),
        ((640, 480), [box(10, 20, 60, 90)], False),
        ((640, 480), [box(10.2, 20.7, 60.1, 90.3), box(200, 20, 300, 90)], False),
        ((128, 128), [box(10.2 + n, 20.7, 60.1, 90.3) for n in range(20)], False),
    ],
)
def test_percentages_are_told_from_objects_in_the_corner(tmp_path, size, polygons, is_percent):
    Image.new("RGB", size).save(tmp_path / "photo.png")
    file = write_lines(tmp_path / "data.jsonl", [LINE | {"mask": [polygon]} for polygon in polygons])
    if is_percent:
        with pytest.raises(InputError, match=r"line 1: .* in percent"):
            opened(file)
    else:
        assert opened(file).expression_count == len(polygons)


@pytest.mark.parametrize("folder", ["real", "."])
def test_paths_out_of_a_linked_folder(tmp_path, folder):
    (tmp_path / "real" / "lists").mkdir(parents=True)
    (tmp_path / "link").symlink_to(tmp_path / "real" / "lists")
    Image.new("RGB", (30, 20)).save(tmp_path / folder / "photo.png")
    line = LINE | {"image": "../photo.png", "mask": box(5, 2, 15, 10)}
    scene = opened(write_lines(tmp_path / "link" / "data.jsonl", [line])).scene(0)
    assert scene.image().shape == (20, 30, 3)


def test_an_empty_mask_is_counted(dataset):
    assert "1 mask is empty" in opened(dataset(Image.fromarray(0 * MASK))).notes


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"{broken", "line 1: not JSON"),
        (b"[1]", "one object per line"),
        ("{}".encode("utf-16"), "UTF-8"),
        (b"\n", "empty"),
        (b"1" * 999, "more than"),
    ],
)
def test_files_that_are_not_json_lines(tmp_path, monkeypatch, content, message):
    monkeypatch.setattr(json_lines, "MAX_LINE", 100)
    (tmp_path / "data.jsonl").write_bytes(content)
    with pytest.raises(InputError, match=message):
        opened(tmp_path / "data.jsonl")
