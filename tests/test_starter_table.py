"""The phrases that the starter is trained on are true."""

import json
import random

import numpy as np
import pytest

import refseg_fast
from starter.colours import COLOURS, colour_map, colour_shares
from starter.phrases import Thing, phrases_for
from starter.table import write_table


def thing(name, x, y=0.5, area=0.05, colour=None):
    return Thing(name, "", area, x, y, y + 0.1, {each: float(each == colour) for each in COLOURS})


def words(one, photo):
    return {
        word
        for seed in range(20)
        for text in phrases_for(one, photo, random.Random(seed))
        for word in text.split()
    }


def test_places_colours_and_landmarks_pick_out_one_object():
    photo = [
        thing("dog", 0.1, colour="black"),
        thing("dog", 0.5, colour="white"),
        thing("dog", 0.9, colour="white"),
    ]
    photo += [thing("car", 0.15, 0.3), thing("dog", 0.02, area=0.001)]
    left, middle, right, _, speck = (words(one, photo) for one in photo)
    assert {"left", "black", "car"} <= left and not left & {"right", "middle", "second"}
    assert {"middle", "second"} <= middle and not middle & {"white", "car"}
    assert "right" in right and not right & {"left", "white", "car"}
    assert not speck


@pytest.mark.parametrize(
    ("rgb", "name"),
    [
        ((200, 20, 30), "red"),
        ((30, 60, 200), "blue"),
        ((240, 240, 235), "white"),
        ((15, 15, 20), "black"),
        ((120, 75, 35), "brown"),
    ],
)
def test_a_person_has_the_colour_of_their_top(rgb, name):
    image = np.full((10, 4, 3), (20, 160, 40), np.uint8)
    image[2:6] = rgb
    assert colour_shares(colour_map(image), np.ones((10, 4)), torso=True)[name] == 1


def test_the_table_holds_no_photo_that_is_scored(shared_data, tmp_path):
    write_table(shared_data, tmp_path / "table.jsonl", left_out=["couch"])
    rows = [row for row in map(json.loads, (tmp_path / "table.jsonl").open()) if row["split"] == "train"]
    trained_on = {row["image"].rpartition("/")[2] for row in rows}
    for data, split in (("refer", "val"), ("refer", "testA"), ("coco", "val")):
        scored = {
            s.scene.name.rpartition("/")[2] for s in refseg_fast.open_dataset(shared_data / data, split=split)
        }
        assert scored and not scored & trained_on
    assert not any(name in text.split() for row in rows for text in row["text"] for name in ("couch", "sofa"))
