import runpy
from pathlib import Path

import pytest

from refseg_fast.trees import token_parents, word_parents

pytestmark = pytest.mark.usefixtures("tree_parser")

SENTENCE = "the giraffe on the left"


def test_word_parents():
    words, parents, mask = word_parents([SENTENCE, " red  bus "])
    assert words[1] == ["red", "bus"]
    assert parents.tolist() == [[1, 1, 1, 4, 2], [1, 1, -1, -1, -1]]
    assert mask.sum(1).tolist() == [5, 2]


def test_word_pieces_special_tokens_and_padding():
    # [CLS] the gi ##raf ##fe on the left [SEP] [PAD]
    spans = [(0, 0), (0, 3), (4, 6), (6, 9), (9, 11), (12, 14), (15, 18), (19, 23), (0, 0), (0, 0)]
    assert token_parents([SENTENCE], [spans]).tolist() == [[-1, 2, -1, 2, 2, 2, 7, 5, -1, -1]]


def test_truncation_and_tokens_that_include_their_space():
    spans = [(0, 3), (3, 11), (11, 14), (14, 18)]
    assert token_parents([SENTENCE], [spans]).tolist() == [[1, -1, 1, 2]]


def test_offsets_of_another_text_are_refused():
    with pytest.raises(ValueError, match="past the end"):
        token_parents(["cat"], [[(0, 9)]])


def test_the_example_trains():
    pytest.importorskip("transformers")
    losses = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "foreign_model.py"))["main"]()
    assert losses[-1] < 0.3 * losses[0]
