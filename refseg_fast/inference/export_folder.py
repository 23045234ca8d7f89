"""An exported model on disk: two ONNX graphs, and what it takes to feed them. Reading one runs no code."""

import hashlib
import io
import json
import os
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from refseg_fast.data.images import PADDING_GREY
from refseg_fast.errors import InputError
from refseg_fast.files import write_atomically
from refseg_fast.settings import user_path
from refseg_fast.text.tokenizer import Tokenizer

FORMAT_VERSION = 1
DESCRIPTION_FILE = "export.json"
IMAGE_GRAPH, EXPRESSION_GRAPH, TRAINING_IMAGES = "image.onnx", "expression.onnx", "training_images.npy"
_PARTS = {
    "model": str,
    "image_size": int,
    "max_words": int,
    "parser": str,
    "vocabulary": list,
    "int8": bool,
    "allows_bfloat16": bool,
    "follows_edges": bool,
    "training": dict,
    "sha256": dict,
}


@dataclass(kw_only=True)
class Export:
    """What a `Checkpoint` holds, with graphs in place of the model."""

    image_graph: bytes
    expression_graph: bytes
    model: str
    """Its name, which is never imported."""
    image_size: int
    tokenizer: Tokenizer
    int8: bool = False
    allows_bfloat16: bool
    """Whether the default precision may be bfloat16."""
    follows_edges: bool = False
    training_images: np.ndarray
    training: dict[str, Any]

    def digest(self) -> bytes:
        """The same for the same export, wherever it lies."""
        words = json.dumps(self.tokenizer.stored()).encode()
        return hashlib.sha256(self.image_graph + self.expression_graph + words).digest()


def is_export(path: str | Path) -> bool:
    """Whether it is an exported folder, or one of its files."""
    given = user_path(path, "a checkpoint")
    parts = (DESCRIPTION_FILE, IMAGE_GRAPH, EXPRESSION_GRAPH)
    return (given.name in parts and given.is_file()) or any((given / part).is_file() for part in parts)


def new_folder(path: str | Path) -> Path:
    """Where an export may go: the finished folder will take its place."""
    folder = user_path(path, "--out").resolve()
    if folder.exists() and (
        not folder.is_dir() or any(folder.iterdir()) or folder.is_mount() or folder == Path.cwd()
    ):
        raise InputError(f"{path} is in use, and nothing is overwritten: give --out a new folder")
    nearest = next(parent for parent in folder.parents if parent.exists())
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise InputError(f"no folder can be made in {nearest}: give --out another place")
    return folder


def save_export(path: str | Path, export: Export) -> None:
    images = io.BytesIO()
    np.save(images, export.training_images)
    files = {
        IMAGE_GRAPH: export.image_graph,
        EXPRESSION_GRAPH: export.expression_graph,
        TRAINING_IMAGES: images.getvalue(),
    }
    description = {
        "format": FORMAT_VERSION,
        "model": export.model,
        "image_size": export.image_size,
        "padding_grey": PADDING_GREY,
        "max_words": export.tokenizer.max_words,
        "int8": export.int8,
        "allows_bfloat16": export.allows_bfloat16,
        "follows_edges": export.follows_edges,
        "training": export.training,
        "sha256": {name: hashlib.sha256(content).hexdigest() for name, content in files.items()},
        **export.tokenizer.stored(),
    }
    description["sha256"][DESCRIPTION_FILE] = _settings_digest(description)
    folder = new_folder(path)
    partial = folder.with_name(f".export.{os.getpid()}.partial")
    partial.mkdir(parents=True)
    try:
        for name, content in (files | {DESCRIPTION_FILE: json.dumps(description, indent=1).encode()}).items():
            write_atomically(partial / name, content)
        # This fails if a file has appeared there since.
        partial.rename(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def load_export(path: str | Path) -> Export:
    given = user_path(path, "a checkpoint")
    folder = given if given.is_dir() else given.parent
    description = _read_description(folder / DESCRIPTION_FILE)

    def content(name: str) -> bytes:
        stored = _read(folder / name)
        if hashlib.sha256(stored).hexdigest() != description["sha256"].get(name):
            raise InputError(f"{folder / name} is damaged, or from another export: copy the folder again")
        return stored

    return Export(
        image_graph=content(IMAGE_GRAPH),
        expression_graph=content(EXPRESSION_GRAPH),
        training_images=np.load(io.BytesIO(content(TRAINING_IMAGES)), allow_pickle=False),
        tokenizer=Tokenizer.restore(description, description["max_words"]),
        **{
            name: description[name]
            for name in ("model", "image_size", "int8", "allows_bfloat16", "follows_edges", "training")
        },
    )


def _read(file: Path) -> bytes:
    if not file.is_file():
        raise InputError(f"{file} is missing: copy the whole exported folder")
    return file.read_bytes()


def _read_description(file: Path) -> dict[str, Any]:
    stored = _read(file)
    try:
        description = json.loads(stored)
        version = int(description["format"])
    except (KeyError, TypeError, ValueError, OverflowError, RecursionError):
        raise InputError(f"{file} is damaged, or not from refseg_fast: copy the folder again") from None
    if version > FORMAT_VERSION:
        raise InputError(
            f"{file} has format {version}, and this version reads up to {FORMAT_VERSION}: upgrade refseg_fast"
        )
    for name, kind in _PARTS.items():
        if not isinstance(description.get(name), kind):
            raise InputError(f"{file} is damaged, as it has no {name}: copy the folder again")
    if _settings_digest(description) != description["sha256"].get(DESCRIPTION_FILE):
        raise InputError(
            f"{file} is damaged, or was edited and may not fit the graphs: copy the folder again"
        )
    return description


def _settings_digest(description: dict[str, Any]) -> str:
    """Of what the graphs were made for, however the file is formatted."""
    settings = [description[name] for name in ("image_size", "max_words", "parser", "vocabulary")]
    return hashlib.sha256(json.dumps(settings).encode()).hexdigest()
