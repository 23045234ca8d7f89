from refseg_fast.text import parsers
from refseg_fast.text.tokenizer import Tokenizer
from refseg_fast.text.vocabulary import Pieces, WordVocabulary


def test_text_in_and_ids_mask_parents_and_spans_out():
    tokens = Tokenizer(parsers.RULES, WordVocabulary(["red", "circle"]), 20)(["The  RED circle.", "circle\0"])
    assert tokens.ids.tolist() == [[1, 2, 3], [3, 0, 0]]
    assert tokens.mask.tolist() == [[True, True, True], [True, False, False]]
    assert tokens.parents.tolist() == [[2, 2, 2], [0, -1, -1]]
    assert tokens.spans.tolist() == [[[0, 3], [4, 7], [8, 14]], [[0, 6], [0, 0], [0, 0]]]


def test_the_limit_cuts_words_and_their_edges():
    tokenizer = Tokenizer(parsers.RULES, WordVocabulary(["a", "b"]), 2)
    sentences = [parsers.Sentence("a x b", ["a", "x", "b"], [2, 0, 2]), parsers.Sentence("b", ["b"], [0])]
    tokens = tokenizer.encode(sentences)
    assert (tokens.ids.tolist(), tokens.parents.tolist()) == ([[2, 1], [3, 0]], [[-1, 0], [0, -1]])
    assert tokenizer.encode(sentences[1:], full_width=True).ids.tolist() == [[3, 0]]
    (phrase,) = tokenizer.read("a x y")
    assert (phrase.read_words, phrase.unknown_words, phrase.cut_words) == (["a", "x"], ["x"], ["y"])


class Letters:
    """Like a pretrained model's vocabulary: parts of words, a special token, and padding that is not 0."""

    padding = 127

    def __contains__(self, word):
        return True

    def pieces(self, sentence):
        places = [place for start, end in sentence.spans() for place in range(start, end)]
        ids = [0, *(ord(sentence.text[place]) for place in places)]
        return Pieces(ids, [], [(0, 0), *((place, place + 1) for place in places)])


def test_a_vocabulary_of_pieces_fits():
    tokenizer = Tokenizer(parsers.RULES, Letters(), 4)
    tokens = tokenizer(["ab cd ef", "a"])
    assert tokens.ids.tolist() == [[0, 97, 98, 99], [0, 97, 127, 127]]
    assert tokens.mask.sum(1).tolist() == [4, 2]
    assert tokenizer.read("ab cd ef")[0].cut_words == ["cd", "ef"]
