import json

import numpy as np
import pytest
from PIL import Image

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
        (Image.fromarray(1 - MASK), {"mask_value": 0}),
        (palette(TWO_LABELS, [(0, 0, 0), (128, 0, 0), (0, 128, 0)]), {"mask_value": 1}),
        (coloured(TWO_LABELS, (0, 0, 0), (128, 0, 0), (0, 128, 0)), {"mask_value": [128, 0, 0]}),
        (None, {"mask": [box(5, 2, 15, 10)]}),
        (None, {"mask": box(5, 2, 15, 10)}),
        (None, {"mask": {"size": [20, 30], "counts": masks.encode(MASK)}}),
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


def test_validation_is_held_out_by_image_whatever_the_order(own_data):
    reversed_lines = write_lines(
        own_data.with_name("reversed.jsonl"), map(json.loads, own_data.read_text().splitlines()[::-1])
    )
    train, val = opened(own_data), opened(own_data, "val")
    assert (train.image_count, val.image_count) == (5, 1)
    assert not np.isin(val.image_keys, train.image_keys).any()
    assert opened(reversed_lines, "val").image_keys == val.image_keys


def test_an_edited_mask_is_noticed(dataset, tmp_path):
    file = dataset()
    opened(file)
    Image.fromarray(1 - MASK).save(tmp_path / "mask.png")
    assert np.array_equal(opened(file).scene(0).mask(1), 1 - MASK)


def test_an_empty_mask_is_counted(dataset):
    assert "1 masks are empty" in opened(dataset(Image.fromarray(0 * MASK))).notes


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
