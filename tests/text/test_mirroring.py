import pytest

import refseg_fast
from refseg_fast.checkpoints import Checkpoint, save_checkpoint
from refseg_fast.data import shapes
from refseg_fast.models import build_model, model_preset
from refseg_fast.text import parsers
from refseg_fast.text.mirroring import can_be_mirrored, mirrored
from refseg_fast.text.tokenizer import Tokenizer
from refseg_fast.text.vocabulary import UNKNOWN, WordVocabulary
from tests.datasets import box, write_lines
from tests.launch import train

EITHER_PARSER = pytest.mark.parametrize("parser", [parsers.RULES, parsers.TOKENS])


@EITHER_PARSER
@pytest.mark.parametrize(
    "pair",
    [
        ("left man's right-hand cup", "right man's left-hand cup"),
        ("bottomright bright light", "bottomleft bright light"),
        ("farleft upright one", "farright upright one"),
        ("leftmost leftovers", "rightmost leftovers"),
        ("guy on the right behind meter", "guy on the left behind meter"),
    ],
)
def test_certain_sides_are_exchanged(parser, pair):
    before, after = parsers.parse(parser, pair)
    assert can_be_mirrored([before.words])
    assert mirrored(before) == after


@EITHER_PARSER
@pytest.mark.parametrize(
    "text",
    [
        "guy right behind meter",
        "left 3 oclock",
        "food left over",
        "what is left",
        "right-angled corner",
        "benchleft",
        "rigth dog",
        "laft dog",
        "rt zebra",
        "ship in the northwest",
    ],
)
def test_one_doubtful_sentence_keeps_its_image_as_it_is(parser, text):
    assert not can_be_mirrored([s.words for s in parsers.parse(parser, ["left cat", text])])


def test_without_a_side_the_language_is_unknown():
    assert not can_be_mirrored([["katze", "links"]])


def test_mirroring_trains_its_words_and_not_the_unknown_one(own_data, tmp_path):
    line = {"text": "rightmost box", "mask": box(80, 9, 110, 40)}
    lines = [line | {"image": str(own_data.with_name(f"{n}.png"))} for n in range(6)]
    file = write_lines(tmp_path / "data.jsonl", lines)
    flags = ["--preset", "tiny", "--recipe.augment", "true", "--max_steps", 3]
    train("--data", file, "--out", tmp_path / "run", *flags)
    segmenter = refseg_fast.load(tmp_path / "run", "cpu")
    assert "leftmost" in segmenter.tokenizer.vocabulary
    assert not segmenter.model.text.embedding.weight[UNKNOWN].any()


def test_fine_tuning_clears_a_trained_unknown_word(tmp_path, monkeypatch):
    monkeypatch.setitem(shapes.SCENES, "val", 2)
    model = build_model(model_preset("vlt", "tiny"), 2)
    model.text.embedding.weight.data[UNKNOWN] = 1
    tokenizer = Tokenizer(parsers.RULES, WordVocabulary([]), 20)
    save_checkpoint(tmp_path / "model.safetensors", Checkpoint(model, tokenizer))
    train("--init", tmp_path, "--out", tmp_path / "run", "--max_steps", 1)
    assert not refseg_fast.load(tmp_path / "run", "cpu").model.text.embedding.weight[UNKNOWN].any()
