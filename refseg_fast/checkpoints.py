"""A model on disk: one safetensors file, which names its frozen hub encoders. Reading one runs no code."""

import codecs
import contextlib
import hashlib
import json
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.torch
import torch
from torch import Tensor

from refseg_fast.encoders.origins import Origin, current_origins, rebuilding
from refseg_fast.encoders.sources import public_name
from refseg_fast.errors import InputError
from refseg_fast.files import write_atomically
from refseg_fast.models import ModelConfig, SegmentationModel, build_model
from refseg_fast.models.registry import ModelChoice, stored_model
from refseg_fast.settings import Settings, merged, user_path
from refseg_fast.text.tokenizer import Tokenizer

FORMAT_VERSION = 2
"""The newest. A model without pretrained encoders or additions is still written in format 1."""
MODEL_FILE = "model.safetensors"
STARTER = "starter"
"""Stands for the model that comes with the package, wherever a checkpoint goes."""
STARTER_FILE = Path(__file__).with_name("starter.safetensors")
LAST_FILE = "last.safetensors"
FOLDERS_FILE = "encoder_folders.txt"
"""Beside a checkpoint, it says where the encoders that came from folders lie on this machine."""
ENCODER_SETTINGS = [("backbone", "name"), ("text", "encoder")]
FILE_SETTINGS = [("backbone", "weights"), ("text", "vectors")]
FROM_A_FILE = "file:"
"""With the file's name, it stands in a checkpoint for a path on the machine that trained it."""
_KEY = "refseg_fast"
_PARTS = {"config": dict, "vocabulary": list, "parser": str, "training": dict}


@dataclass
class Checkpoint:
    model: SegmentationModel
    tokenizer: Tokenizer
    training_images: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))
    """Their keys, so that evaluation can report images that the model has seen."""
    training: dict[str, Any] = field(default_factory=dict)
    """How it was trained: preset, seed and step, and the data's name, partition, division and fingerprint."""

    @property
    def image_size(self) -> int:
        return self.model.config.image_size

    @property
    def follows_edges(self) -> bool:
        return self.model.config.additions.edges

    def digest(self) -> bytes:
        """The same for the same model, wherever its file lies."""
        digest = hashlib.sha256(json.dumps([self.model.config.settings(), self.tokenizer.stored()]).encode())
        origins = current_origins(self.model)
        named = _named_weights(self.model, origins)
        digest.update("".join(origin.digest or "" for origin in origins.values()).encode())
        for name, tensor in self.model.state_dict().items():
            if name not in named:
                digest.update(tensor.cpu().flatten().view(torch.uint8).numpy())
        return digest.digest()


def without_local_paths(settings: Settings) -> Settings:
    """A checkpoint holds what was read from these files, and is given to others."""
    for section, key in FILE_SETTINGS:
        source = settings[section][key]
        if not re.fullmatch(rf"random|pretrained|glove|spacy:\w+|{FROM_A_FILE}[^/]*", source):
            settings = merged(settings, {section: {key: FROM_A_FILE + Path(source).name}})
    for section, key in ENCODER_SETTINGS:
        if name := settings[section].get(key):
            settings = merged(settings, {section: {key: public_name(name)}})
    return settings


def _named_weights(model: SegmentationModel, origins: dict[str, Origin]) -> dict[str, Tensor]:
    """Those that a checkpoint leaves out, as it holds their source's name and digest."""
    prefixes = tuple(f"{name}." for name, origin in origins.items() if origin.digest)
    return {name: weight for name, weight in model.state_dict().items() if name.startswith(prefixes)}


def save_checkpoint(
    path: Path,
    checkpoint: Checkpoint,
    state: dict[str, Any] | None = None,
    tensors: dict[str, Tensor] | None = None,
) -> None:
    """`state` and `tensors` are what a training run adds in order to resume."""
    config, origins = checkpoint.model.config, current_origins(checkpoint.model)
    named = _named_weights(checkpoint.model, origins)
    everything = {f"model.{n}": value for n, value in checkpoint.model.state_dict().items() if n not in named}
    everything |= {"training_images": torch.from_numpy(checkpoint.training_images)} | (tensors or {})
    description = {
        "format": FORMAT_VERSION
        if origins or checkpoint.tokenizer.has_pieces or config.additions.is_used
        else 1,
        "config": without_local_paths(config.settings()),
        **checkpoint.tokenizer.stored(),
        "training": checkpoint.training,
        "state": state,
    }
    if origins:
        description["encoders"] = {name: origin.stored() for name, origin in origins.items()}
    # Copied, as cuDNN keeps an RNN's weights in one buffer, which safetensors refuses.
    plain = {
        name: t.to("cpu", memory_format=torch.contiguous_format, copy=True) for name, t in everything.items()
    }
    write_atomically(path, safetensors.torch.save(plain, {_KEY: json.dumps(description)}))


def model_file(path: str | Path) -> Path:
    given = user_path(path, "a checkpoint")
    file = given / MODEL_FILE if given.is_dir() else given
    if not file.is_file():
        if (given / LAST_FILE).is_file():
            raise InputError(
                f"{given} has no {MODEL_FILE} until its first validation: "
                f"resume it, or give {given / LAST_FILE}"
            )
        # A run of the user's own may have that name.
        if str(path) == STARTER:
            return STARTER_FILE
        raise InputError(f"no checkpoint at {file}: give {STARTER}, a run folder or its {MODEL_FILE}")
    return file


def read_description(path: str | Path) -> dict[str, Any]:
    file = model_file(path)
    try:
        # For torch, safetensors opens the path twice, and a run may replace the file in between.
        with safetensors.safe_open(file, "numpy") as opened:
            description = json.loads((opened.metadata() or {})[_KEY])
        version = int(description["format"])
    except safetensors.SafetensorError:
        raise InputError(
            f"{file} is cut short, or not a safetensors file: copy the run's {MODEL_FILE} again"
        ) from None
    except (KeyError, TypeError, ValueError, OverflowError, RecursionError):
        raise InputError(
            f"{file} was not written by refseg_fast: give a run folder or its {MODEL_FILE}"
        ) from None
    if version > FORMAT_VERSION:
        raise InputError(
            f"{file} has format {version}, and this version reads up to {FORMAT_VERSION}: upgrade refseg_fast"
        )
    for name, kind in _PARTS.items():
        _part(file, description, name, kind)
    return description


def read_state(path: str | Path, name: str) -> Settings:
    """One section of what a training run added to the checkpoint."""
    return _part(path, _part(path, read_description(path), "state", dict), name, dict)


def _part(path: str | Path, stored: Settings, name: str, kind: type) -> Any:
    if not isinstance(stored.get(name), kind):
        raise InputError(f"{path} is damaged, as it has no {name}: copy the run's file again")
    return stored[name]


def read_model_config(path: str | Path, model: ModelChoice | None = None) -> ModelConfig:
    """`model` is the user's own class, which a checkpoint of such a model needs."""
    description = read_description(path)
    with _explaining_mismatches(path):
        settings = description["config"]
        return ModelConfig.from_settings(stored_model(settings["model"], model, path), settings)


def load_checkpoint(path: str | Path, model: ModelChoice | None = None) -> Checkpoint:
    """The model comes on the CPU, in eval mode."""
    config, description = read_model_config(path, model), read_description(path)
    tensors = safetensors.torch.load(model_file(path).read_bytes())
    weights = {name.removeprefix("model."): t for name, t in tensors.items() if name.startswith("model.")}
    with _explaining_mismatches(path):
        tokenizer = Tokenizer.restore(description, config.text.max_words)
        folders, stored = _encoder_folders(model_file(path)), dict(description.get("encoders", {}))
        origins = {name: Origin(**origin, folders=folders) for name, origin in stored.items()}
        # Building a model draws random numbers, which loading one must not take from the caller.
        with torch.random.fork_rng(devices=[]), rebuilding(origins.values()):
            built = build_model(config, len(tokenizer.vocabulary))
        built.load_state_dict(_named_weights(built, origins) | weights)
        images = tensors["training_images"].numpy().copy()
        return Checkpoint(built.eval(), tokenizer, images, description["training"])


def _encoder_folders(checkpoint: Path) -> list[Path]:
    """One a line. A relative path starts at the checkpoint's folder."""
    file = checkpoint.absolute().with_name(FOLDERS_FILE)
    lines = file.read_bytes().removeprefix(codecs.BOM_UTF8).splitlines() if file.is_file() else []
    return [file.parent / user_path(os.fsdecode(line.strip()), str(file)) for line in lines if line.strip()]


@contextlib.contextmanager
def _explaining_mismatches(path: str | Path) -> Iterator[None]:
    try:
        yield
    except (KeyError, TypeError, AttributeError, OverflowError, RuntimeError) as error:
        cause = " ".join(str(error).split())[:200]
        raise InputError(
            f"{model_file(path)} does not match the model that it describes ({cause}): "
            "copy the file again, or for a model of your own, use the code that trained it"
        ) from error
