"""Pretrained word vectors, from GloVe, a user's file or a spaCy pipeline. Only the wanted rows are kept."""

import contextlib
import io
import itertools
import zipfile
import zlib
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import IO

import numpy as np

from refseg_fast.errors import InputError
from refseg_fast.text.parsers import clean_text

MAX_LINE = 1 << 20


class _Selection:
    """Takes the wanted words and the first `common` plain ones. Files list the most frequent first."""

    def __init__(self, wanted: Collection[str], common: int) -> None:
        self.wanted, self.common = set(wanted), common
        self.vectors: dict[str, np.ndarray] = {}
        self.capitalised: set[str] = set()

    def word_for(self, token: str) -> str | None:
        """The word that a token's vector should serve. A capitalised token does until a plain one comes."""
        word = token.casefold()
        if word in self.vectors:
            if word != token or word not in self.capitalised:
                return None
            self.capitalised.remove(word)
        elif word in self.wanted:
            if word != token:
                self.capitalised.add(word)
        elif self.common and token.isalpha() and token == clean_text(token[:100]):
            self.common -= 1
        else:
            return None
        return word


def read_vectors(source: str, wanted: Collection[str], common: int) -> dict[str, np.ndarray]:
    # A pipeline's words come in no order, so none can be called common.
    selection = _Selection(wanted, 0 if source.startswith("spacy:") else common)
    if source.startswith("spacy:"):
        _read_spacy(source.removeprefix("spacy:"), selection)
    else:
        _read_file(_download_glove() if source == "glove" else Path(source).expanduser(), selection)
    if not selection.vectors.keys() & selection.wanted:
        raise InputError(
            f"{source} has a vector for none of the dataset's words: choose other --text.vectors"
        )
    return selection.vectors


def _download_glove() -> Path:
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download("stanfordnlp/glove", "glove.840B.300d.zip"))
    except Exception as error:
        raise InputError(
            f"could not download GloVe ({type(error).__name__}): "
            "pass a file as --text.vectors, or train without it by --text.vectors random"
        ) from error


def _read_spacy(name: str, selection: _Selection) -> None:
    import spacy

    try:
        # The name may come from a checkpoint, and spaCy would import any installed package of that name.
        if spacy.util.is_package(name) and name not in spacy.util.get_installed_models():
            raise OSError
        vocabulary = spacy.load(name).vocab
    except OSError:
        raise InputError(
            f"spaCy has no pipeline {name}: install it with `python -m spacy download {name}`"
        ) from None
    for key, row in vocabulary.vectors.key2row.items():
        if word := selection.word_for(vocabulary.strings[key]):
            selection.vectors[word] = np.array(vocabulary.vectors.data[row])


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[IO[bytes]]:
    if not path.is_file():
        raise InputError(f'no file {path}: text.vectors is "random", "glove", "spacy:PIPELINE" or a file')
    if path.suffix.lower() != ".zip":
        with path.open("rb") as file:
            yield file
        return
    with zipfile.ZipFile(path) as archive:
        names = [n for n in archive.namelist() if not n.endswith("/") and not n.startswith("__MACOSX/")]
        if len(names) != 1:
            raise InputError(f"{path} holds {len(names)} files: unpack it, and name the one to use")
        with archive.open(names[0]) as file:
            yield file


def _read_file(path: Path, selection: _Selection) -> None:
    """A line is a token, which may contain spaces, and its numbers. word2vec's header line is allowed."""
    width = number = 0
    try:
        with (
            _opened(path) as file,
            io.TextIOWrapper(file, encoding="utf-8-sig") as text,
            np.errstate(over="raise"),
        ):
            for line in iter(lambda: text.readline(MAX_LINE), ""):
                number += 1
                if not line.strip():
                    continue
                if not width:
                    fields = line.split()
                    if len(fields) == 2 and all(field.isdigit() for field in fields):
                        width = int(fields[1])
                        continue
                    width = len(list(itertools.takewhile(_is_number, fields[:0:-1])))
                    if not width:
                        raise ValueError
                # Most lines are not wanted, and their first field says so.
                first = line.split(None, 1)[0]
                if not selection.common and first.casefold() not in selection.wanted:
                    continue
                # As bytes, which split at ASCII spaces alone: a no-break space is one of GloVe's tokens.
                token, *numbers = (field.decode() for field in line.encode().rsplit(None, width))
                # A line with more numbers than the others must not pass for a token with spaces.
                if len(numbers) != width or (
                    first.isalpha() and all(map(_is_number, token.split()[1:] or "x"))
                ):
                    raise ValueError
                if word := selection.word_for(token.strip()):
                    selection.vectors[word] = np.array(numbers, np.float32)
                    if not np.isfinite(selection.vectors[word]).all():
                        raise ValueError
    except InputError:
        raise
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text: save the vectors as text, one word a line") from None
    except (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError) as error:
        raise InputError(f"{path} cannot be read ({error}): fetch it again, or unpack it") from None
    except (ValueError, ArithmeticError):
        raise InputError(
            f"{path}, line {number}: expected a word and {width or 'its'} numbers, between spaces"
        ) from None


def _is_number(field: str) -> bool:
    try:
        float(field)
    except ValueError:
        return False
    return True
