"""The user's cache folder, and the images that are copied into it from inside annotation files."""

import hashlib
import os
from pathlib import Path

import platformdirs

from refseg_fast.errors import InputError


def cache_folder() -> Path:
    folder = os.environ.get("REFSEG_FAST_CACHE") or platformdirs.user_cache_dir("refseg_fast")
    return Path(folder).expanduser().absolute()


def cannot_write(folder: Path, error: Exception) -> InputError:
    return InputError(f"cannot write to {folder} ({error}): set REFSEG_FAST_CACHE to another folder")


def extracted(content: bytes) -> Path:
    """A file with an embedded image. It is named by its content, so a photo in many rows is one file."""
    suffix = ".jpg" if content.startswith(b"\xff\xd8") else ".png" if content[1:4] == b"PNG" else ".image"
    file = cache_folder() / "embedded" / (hashlib.sha256(content).hexdigest()[:32] + suffix)
    try:
        if not file.exists() or file.stat().st_size != len(content):
            file.parent.mkdir(parents=True, exist_ok=True)
            # Waiting for the disk after each of many small files would take longer than all the rest.
            partial = file.with_name(f".{os.getpid()}.partial")
            partial.write_bytes(content)
            partial.replace(file)
    except OSError as error:
        raise cannot_write(file.parent, error) from error
    return file


def is_extracted(file: Path) -> bool:
    return file.parent.name == "embedded" and file.parent.parent == cache_folder()
