import os
import shutil

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from refseg_fast.data.datasets import DataConfig, open_split
from refseg_fast.data.formats import table
from refseg_fast.errors import InputError
from tests.datasets import box, write_lines

SIDE = 12


def write(folder):
    rng, lines = np.random.default_rng(0), []
    for number in range(3):
        Image.fromarray(rng.integers(256, size=(SIDE, SIDE), dtype=np.uint8)).save(folder / f"{number}.bmp")
        Image.fromarray(rng.random((SIDE, SIDE)) < 0.5).convert("L").save(folder / f"mask{number}.bmp")
        line = {"image": f"{number}.bmp", "split": "train"}
        lines += [line | {"text": f"cat {number}", "mask": f"mask{number}.bmp"}]
        lines += [line | {"text": f"dog {number}", "mask": box(0, 0, 5, 2 + number)}]
    write_lines(folder / "data.jsonl", lines)
    return lines


def opened(folder, parser="rules"):
    return open_split(DataConfig(data=str(folder / "data.jsonl")), "train", parser)


def invert_pixel(path, place):
    """The file keeps its size and its time, as after `cp -p`."""
    before, pixels = path.stat(), np.array(Image.open(path))
    pixels.flat[place] ^= 255
    Image.fromarray(pixels).save(path)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


CHANGES = ["image", "mask", "polygon", "phrase", "pairing", "removal", "split"]


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.sampled_from(CHANGES), st.integers(0, 2), st.integers(0, SIDE * SIDE - 1))
def test_any_change_of_the_data_is_noticed(tmp_path_factory, change, number, place):
    folder = tmp_path_factory.mktemp("data")
    lines = write(folder)
    before, cat, dog = opened(folder).fingerprint, lines[2 * number], lines[2 * number + 1]
    if change in ("image", "mask"):
        invert_pixel(folder / cat[change], place)
    else:
        if change == "polygon":
            dog["mask"][2 * (place % 4)] += 4
        elif change == "phrase":
            cat["text"] = cat["text"].replace("cat"[place % 3], "x")
        elif change == "pairing":
            cat["text"], dog["text"] = dog["text"], cat["text"]
        elif change == "removal":
            lines.remove(dog)
        else:
            dog["split"] = "val"
        write_lines(folder / "data.jsonl", lines)
    assert opened(folder).fingerprint != before


def test_nothing_else_changes_the_fingerprint(tmp_path):
    (tmp_path / "here").mkdir()
    lines, there = write(tmp_path / "here"), tmp_path / "there"
    shutil.copytree(tmp_path / "here", there)
    Image.open(there / "mask0.bmp").save(there / "mask0.png")
    (there / "0.bmp").rename(there / "photo.bmp")
    lines[0] |= {"image": "photo.bmp", "mask": "mask0.png", "text": "Cat  0.", "author": "me"}
    lines[1] |= {"image": "./photo.bmp"}
    file = write_lines(there / "data.jsonl", lines)
    file.write_text("\n" + file.read_text())
    assert opened(there, "spacy_tokens").fingerprint == opened(tmp_path / "here").fingerprint


def test_a_live_run_keeps_its_version(tmp_path):
    write(tmp_path)
    live = opened(tmp_path)
    masks = [live.scene(index).mask(0) for index in range(3)]
    (tmp_path / "mask0.bmp").unlink()
    invert_pixel(tmp_path / "mask2.bmp", 0)
    shutil.copy(tmp_path / "mask1.bmp", tmp_path / "mask0.bmp")
    assert opened(tmp_path).fingerprint != live.fingerprint
    assert np.array_equal([live.scene(index).mask(0) for index in range(3)], masks)


def test_a_mask_saved_during_preparation_is_read_next_time(tmp_path, monkeypatch):
    write(tmp_path)
    read = table.read_mask_file

    def read_then_save(path, *arguments, **options):
        mask = read(path, *arguments, **options)
        invert_pixel(path, 0)
        return mask

    with monkeypatch.context() as patch:
        patch.setattr(table, "read_mask_file", read_then_save)
        stale = opened(tmp_path).scene(0).mask(0)
    assert opened(tmp_path).scene(0).mask(0)[0, 0] != stale[0, 0]


def test_an_image_resized_under_a_run_is_named(tmp_path):
    write(tmp_path)
    live = opened(tmp_path)
    Image.new("L", (SIDE, 5)).save(tmp_path / "0.bmp")
    with pytest.raises(InputError, match=r"0\.bmp has changed size"):
        live.scene(0).image()
