import pickle

import pytest
import torch
import transformers

from refseg_fast.encoders import TextConfig, build_text_encoder, phrase_memory
from refseg_fast.encoders.pretrained_text import piece_vocabulary
from refseg_fast.errors import InputError
from refseg_fast.reference import twin
from refseg_fast.text.mirroring import mirrored
from refseg_fast.text.parsers import parse_by_rules
from refseg_fast.text.tokenizer import Tokenizer
from tests.pretrained import TOKENIZERS, downloaded, library_model, save_encoder

TEXTS = ["red circle on the left", "red", "a triangle"]
TOWERS = {"bert": "bert", "roberta": "", "siglip": "text_model", "clip": "text_model"}


def opened(name, **settings):
    encoder = build_text_encoder(TextConfig(encoder=name, **settings), 0, 8).eval()
    return encoder, Tokenizer("rules", piece_vocabulary(name), encoder.max_words)


@pytest.mark.parametrize("family", TOWERS)
@pytest.mark.parametrize("frozen", [True, False])
def test_each_phrase_gets_what_the_library_makes_of_it_alone(tmp_path, family, frozen):
    encoder, tokenizer = opened(save_encoder(tmp_path, family), frozen=frozen, max_words=30)
    tokens = tokenizer(TEXTS)
    words, sentences = encoder.states(tokens.ids)
    model, own_tokenizer = library_model(family).get_submodule(TOWERS[family]), TOKENIZERS[family]()
    for row, text in enumerate(TEXTS):
        padding = "max_length" if family == "siglip" else False
        inputs = own_tokenizer(text, padding=padding, return_tensors="pt", return_special_tokens_mask=True)
        are_pieces = inputs.pop("special_tokens_mask")[0] == 0
        result = model(**inputs)
        states = result.last_hidden_state[0]
        sentence = states.mean(0) if "bert" in family else result.pooler_output[0]
        torch.testing.assert_close(words[row, tokens.mask[row]], states[are_pieces], rtol=1e-4, atol=1e-4)
        torch.testing.assert_close(sentences[row], sentence, rtol=1e-4, atol=1e-4)
    found = encoder(tokens.ids)
    assert torch.equal(found.word_mask, tokens.mask)
    torch.testing.assert_close(
        (*found[:2], found.embedding), twin(encoder)(tokens.ids, tokens.mask), rtol=1e-4, atol=1e-4
    )


@pytest.mark.parametrize("family", ["bert", "siglip"])
def test_a_piece_numbered_0_is_no_padding(tmp_path, family):
    encoder, tokenizer = opened(save_encoder(tmp_path, family))
    assert tokenizer.vocabulary.id_of("red" if family == "bert" else "▁red") == 0
    assert encoder(tokenizer(["red circle", "red"]).ids).word_mask.tolist() == [[True, True], [True, False]]


@pytest.mark.parametrize(
    ("family", "text", "parents"),
    [
        # tri a n g l e, on, the, left
        ("bert", "triangle on the left", [-1, 0, 0, 0, 0, 0, 0, 8, 6]),
        # ▁red, ▁ b o x, ▁on, ▁left. The comma has no piece.
        ("siglip", "red, box on left", [1, -1, 1, 1, 1, 1, 5]),
        ("clip", "red box", [1, -1, 1, 1]),
        ("roberta", "a cat b", [4, 4, 1, 1, -1, 4]),
    ],
)
def test_trees_span_the_pieces(tmp_path, family, text, parents):
    vocabulary = pickle.loads(pickle.dumps(piece_vocabulary(save_encoder(tmp_path, family))))
    assert Tokenizer("rules", vocabulary, 20)(text).parents[0].tolist() == parents


@pytest.mark.parametrize("family", TOWERS)
def test_mirroring_exchanges_the_sides(tmp_path, family):
    vocabulary = piece_vocabulary(save_encoder(tmp_path, family))
    assert "rightmost" in vocabulary
    found = vocabulary.pieces(mirrored(parse_by_rules("leftmost circle on the right")))
    assert found == vocabulary.pieces(parse_by_rules("rightmost circle on the left"))


def test_odd_phrases_stay_phrases(tmp_path):
    encoder, tokenizer = opened(save_encoder(tmp_path / "siglip", "siglip"))
    assert encoder(tokenizer("?!").ids).word_mask.tolist() == [[True]]
    assert tokenizer.read("red 猫")[0].unknown_words == ["猫"]
    vocabulary = piece_vocabulary(save_encoder(tmp_path / "roberta", "roberta"))
    assert vocabulary.id_of("</s>") + 1 not in vocabulary.pieces(parse_by_rules("a </s> b")).ids


def test_a_list_of_pieces_serves_as_the_tokenizer(tmp_path):
    expected = opened(save_encoder(tmp_path, "bert"))[1](TEXTS)
    numbers = TOKENIZERS["bert"]().get_vocab()
    (tmp_path / "tokenizer.json").unlink()
    with pytest.raises(InputError, match="has no tokenizer"):
        opened(str(tmp_path))
    (tmp_path / "vocab.txt").write_text("\n".join(sorted(numbers, key=numbers.get)))
    torch.testing.assert_close(opened(str(tmp_path))[1](TEXTS), expected)


def test_the_word_limit_must_fit_its_positions(tmp_path):
    encoder, tokenizer = opened(save_encoder(tmp_path, "siglip"), max_words=63)
    assert encoder(tokenizer("red " * 70).ids).word_mask.sum() == 63
    with pytest.raises(InputError, match="at most 63"):
        opened(str(tmp_path), max_words=64)


@pytest.fixture
def counted(tmp_path, monkeypatch):
    """A frozen encoder, tokens, and how many rows each call of its network has had."""
    encoder, tokenizer = opened(save_encoder(tmp_path, "siglip"))
    forward, rows = type(encoder.network).forward, []

    def counting(self, input_ids, **options):
        rows.append(len(input_ids))
        return forward(self, input_ids, **options)

    monkeypatch.setattr(type(encoder.network), "forward", counting)
    return encoder, tokenizer(TEXTS).ids, rows


def test_a_phrase_runs_once_and_alike_in_any_batch(counted):
    encoder, tokens, rows = counted
    words, sentences = encoder.train().states(tokens[[0, 1, 1, 2, 0]])
    encoder(tokens[1:, :3][:1]).sentence.sum().backward()
    assert rows == [4]
    phrase_memory._memories.clear()
    alone = encoder.states(tokens[2:])
    assert torch.equal(alone[0][0], words[3])
    assert torch.equal(alone[1][0], sentences[3])


@pytest.mark.parametrize(
    "change",
    [
        lambda head: head.weight[1, 1].add_(1),
        lambda head: head.weight.data.mul_(2),
        lambda head: head.register_forward_hook(lambda _, __, result: -result),
        lambda head: setattr(head, "bias", torch.nn.Parameter(head.bias + 1)),
    ],
)
def test_a_changed_network_runs_again(counted, change):
    encoder, tokens, _ = counted
    before = encoder.states(tokens)[1]
    change(encoder.network.head)
    expected = twin(encoder)(tokens, tokens != 0)
    assert not torch.allclose(encoder.states(tokens)[1], before)
    torch.testing.assert_close(encoder(tokens)[:2], expected[:2], rtol=1e-4, atol=1e-4)


def test_half_precision_results_do_not_serve_float32(counted):
    encoder, tokens, rows = counted
    with torch.autocast("cpu"):
        encoder(tokens)
    encoder(tokens)
    assert sum(rows) == 2 * len(tokens)


def test_the_memory_is_bounded(counted, monkeypatch):
    encoder, tokens, rows = counted
    monkeypatch.setattr(phrase_memory, "MOST_BYTES", 4 * 16 * 12)
    torch.testing.assert_close(encoder(tokens), encoder(tokens))
    assert len(tokens) < sum(rows) < 2 * len(tokens)
    assert phrase_memory._memories[encoder.network].bytes <= phrase_memory.MOST_BYTES


def test_the_real_siglip():
    name = "google/siglip-base-patch16-224"
    encoder, tokenizer = downloaded(lambda: opened(name))
    pieces = tokenizer.vocabulary.pieces(parse_by_rules("a photo of 2 cats")).ids
    ids = torch.tensor([[piece - 1 for piece in pieces] + [1] * (64 - len(pieces))])
    expected = transformers.SiglipTextModel.from_pretrained(name, local_files_only=True)(ids).pooler_output
    found = encoder.states(tokenizer("A photo of 2 cats!").ids)[1]
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-3)
