import importlib.util
import zipfile

import pytest

from refseg_fast.errors import InputError
from refseg_fast.text.word_vectors import read_vectors

TEXT = "the 1 0\nCat 2 0\n\xa0 3 0\n. . . 4 0\ncat 5 0\nat a@b.c 6 0\nParis 7 0\n2 8 0\ndog 9 0\nat 10 0\n"
EXPECTED = {"cat": 5, "paris": 7, "at": 10, "2": 8}


def firsts(source, common=0):
    return {
        word: vector[0] for word, vector in read_vectors(str(source), [*EXPECTED, "absent"], common).items()
    }


@pytest.mark.parametrize(
    "content", [TEXT, "\ufeff10 2\r\n" + TEXT.replace("\n", " \r\n\r\n"), TEXT.replace(" ", "\t")]
)
def test_text_files(tmp_path, content):
    (tmp_path / "vectors.txt").write_bytes(content.encode())
    assert firsts(tmp_path / "vectors.txt") == EXPECTED
    assert firsts(tmp_path / "vectors.txt", common=1) == EXPECTED | {"the": 1}
    assert firsts(tmp_path / "vectors.txt", common=9) == EXPECTED | {"the": 1, "dog": 9}


def test_glove_comes_from_the_hub_as_a_zip(tmp_path, monkeypatch):
    with zipfile.ZipFile(tmp_path / "glove.840B.300d.zip", "w") as archive:
        archive.writestr("glove.840B.300d.txt", TEXT)
    files = {("stanfordnlp/glove", "glove.840B.300d.zip"): tmp_path / "glove.840B.300d.zip"}
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *name: files[name])
    assert firsts("glove") == EXPECTED
    files.clear()
    with pytest.raises(InputError, match=r"could not download GloVe .* --text\.vectors random"):
        firsts("glove")


@pytest.mark.parametrize("line", ["cat 1", "cat 1 x", "cat nan 0", "cat 1e99 0", "cat 1 2 3", "cat 1,5 2,5"])
def test_a_bad_line_is_named(tmp_path, line):
    (tmp_path / "vectors.txt").write_text(f"the 1 0\n{line}\n")
    with pytest.raises(InputError, match="line 2"):
        firsts(tmp_path / "vectors.txt")


def test_any_damage_to_a_zip_is_named_or_harmless(tmp_path):
    path = tmp_path / "vectors.zip"
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("vectors.txt", TEXT)
    whole = path.read_bytes()
    for place in range(len(whole)):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 0x81]) + whole[place + 1 :])
        try:
            assert firsts(path) == EXPECTED
        except InputError as error:
            assert str(path) in str(error)


def test_a_package_that_is_no_pipeline_is_not_imported(monkeypatch):
    monkeypatch.setattr("spacy.load", lambda name: pytest.fail(f"{name} was loaded"))
    with pytest.raises(InputError, match="spaCy has no pipeline pytest"):
        read_vectors("spacy:pytest", ["dog"], 0)


@pytest.mark.skipif(
    not importlib.util.find_spec("en_core_web_md"), reason="python -m spacy download en_core_web_md"
)
def test_spacy_vectors():
    vectors = read_vectors("spacy:en_core_web_md", ["dog", "puppy", "left"], 5)
    assert vectors.keys() == {"dog", "puppy", "left"}
    assert vectors["dog"] @ vectors["puppy"] > vectors["dog"] @ vectors["left"]
