"""A pretrained model's files, on the Hugging Face hub or in a folder. Only JSON and safetensors are read."""

import hashlib
import json
import os
from concurrent.futures import ThreadPoolExecutor
from http import HTTPStatus
from pathlib import Path
from typing import Any, Literal

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from refseg_fast.errors import InputError
from refseg_fast.settings import user_path

Tower = Literal["image", "text"]

FROM_A_FOLDER = "folder:"
"""With the folder's name, it stands in a checkpoint for a path on the machine that trained it."""
CONFIG_FILE, WEIGHTS_FILE, SHARDS_FILE = "config.json", "model.safetensors", "model.safetensors.index.json"
# How the names of the other tower's weights start, in a model that has both.
_OTHER_TOWER = {"image": ("text_", "logit_"), "text": ("vision_", "visual_", "logit_")}


def names_a_source(name: str) -> bool:
    """Whether it is a hub name or a folder. A bare word is not: it is one of ours, or timm's."""
    return "/" in name or name.startswith((".", "~", FROM_A_FOLDER))


def public_name(name: str) -> str:
    """As a checkpoint holds it."""
    return FROM_A_FOLDER + Path(name).name if Path(name).is_absolute() else name


def absolute_name(name: str, setting: str) -> str:
    """A folder's path then holds from any working directory. A hub name loses timm's prefix."""
    if name.startswith((".", "~", os.sep)):
        return os.path.abspath(user_path(name, setting))  # noqa: PTH100 - Path's own keeps ".."
    return name.removeprefix("hf-hub:")


def name_on_this_machine(name: str | os.PathLike[str]) -> str:
    """For what a user has just typed: OWNER/NAME means a folder if there is one, and a `Path` always does."""
    written = os.fspath(name)
    is_folder = not isinstance(name, str) or ("/" in written and os.path.isdir(written))  # noqa: PTH112
    return str(user_path(written, "an encoder").absolute()) if is_folder else written


class Source:
    """The hub is asked only for what is not in its cache, and all files come from one commit."""

    def __init__(self, name: str, revision: str | None = None) -> None:
        self.name, self.folder = name, Path(name) if Path(name).is_absolute() else None
        self.repository, _, named_revision = name.partition("@")
        self.revision = revision or named_revision or None
        if name.startswith(FROM_A_FOLDER):
            raise InputError(f"{name} stands for a folder that a checkpoint was trained with: give its path")
        if self.folder and not self.folder.is_dir():
            raise InputError(f"there is no folder {name}: give an encoder's folder, or its name on the hub")

    def file(self, name: str, *, download: bool = True) -> Path | None:
        if self.folder:
            return self.folder / name if (self.folder / name).is_file() else None
        import huggingface_hub as hub

        try:
            found = hub.try_to_load_from_cache(self.repository, name, revision=self.revision)
            if download and not found:
                found = hub.hf_hub_download(self.repository, name, revision=self.revision)
        except hub.errors.RemoteEntryNotFoundError:
            return None
        except Exception as error:
            # A mirror's 404 does not say whether the file is missing, or the whole model.
            status = getattr(getattr(error.__cause__, "response", None), "status_code", None)
            if status == HTTPStatus.NOT_FOUND and name != CONFIG_FILE:
                return None
            raise InputError(
                f"could not download {name} of {self.name} ({type(error).__name__}): check the name and the "
                "connection, or give a folder that holds the model, as ./NAME"
            ) from error
        if not isinstance(found, str):  # Not in the cache, which may also know that there is no such file.
            return None
        self.revision = Path(found).parent.name
        return Path(found)

    def settings(self, name: str) -> dict[str, Any]:
        """A JSON file's content, or nothing if there is no such file."""
        file = self.file(name)
        try:
            return dict(json.loads(file.read_bytes())) if file else {}
        except (TypeError, ValueError, RecursionError):
            raise InputError(f"{file} is damaged: get the file again") from None

    def config(self) -> dict[str, Any]:
        if not (config := self.settings(CONFIG_FILE)):
            raise InputError(
                f"{self.name} has no {CONFIG_FILE}: give a model that transformers or timm saved"
            )
        return config

    def weights(self, tower: Tower) -> dict[str, Tensor]:
        files = [self.file(WEIGHTS_FILE, download=not self.file(SHARDS_FILE, download=False))]
        if not files[0]:
            shards = self.settings(SHARDS_FILE).get("weight_map", {}).values()
            files = [self.file(Path(shard).name) for shard in sorted(set(shards))]
        if not files or not all(files):
            raise InputError(
                f"{self.name} has no {WEIGHTS_FILE}, or lacks a part of it, and pickled weights are not "
                "read: if you trust it, save it to a folder with save_pretrained, and give that"
            )
        weights: dict[str, Tensor] = {}
        for file in files:
            try:
                weights |= safetensors.torch.load_file(str(file))
            except safetensors.SafetensorError:
                raise InputError(f"{file} is cut short or damaged: get the file again") from None
        return {name: weight for name, weight in weights.items() if not name.startswith(_OTHER_TOWER[tower])}


def weights_digest(weights: dict[str, Tensor]) -> str:
    """Of the tensors as they are stored, so it depends neither on their shards nor on a library's version."""

    def digest(name: str) -> bytes:
        tensor = weights[name]
        hashed = hashlib.sha256(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        hashed.update(tensor.flatten().view(torch.uint8).numpy().data)
        return hashed.digest()

    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        return hashlib.sha256(b"".join(pool.map(digest, sorted(weights)))).hexdigest()
