"""Encoded images in the user's cache folder, one file each, shared by every run and process.

A file ends in a checksum of its name and content. So one that is cut short, damaged or still being written
reads as missing, and neither a kill nor a power cut needs any repair.
"""

import contextlib
import os
import shutil
import time
import zlib
from collections.abc import Container, Sequence
from pathlib import Path

import filelock
import numpy as np

from refseg_fast.data.cache_folder import cache_folder
from refseg_fast.terminal import say

SUFFIX = ".features"
CHECKSUM_BYTES = 4
DEFAULT_BUDGET = 20 * 10**9
KEPT_SECONDS = 30 * 24 * 3600
# For checkpoints, which may share the disk.
RESERVED_BYTES = 5 * 10**9
LOCK_SECONDS = 30


def features_folder() -> Path:
    return cache_folder() / "features"


class FeatureStore:
    """Holds at most `budget` bytes, and never more than it leaves free beyond the reserve.

    A run makes room by removing what it has no use for, the longest unused first. It never exchanges its own
    files: an epoch reads them all in turn, so each would be gone before its next use.
    """

    def __init__(self, folder: Path, budget: int | None = None) -> None:
        self.folder, self.is_writable, self._has_own_budget = folder, True, budget is not None
        self.budget = DEFAULT_BUDGET if budget is None else budget
        # The files' total size, which saves each writer a pass over the folder.
        self._ledger = folder / "bytes"
        self._spare: list[Path] = []

    def __contains__(self, name: object) -> bool:
        return os.path.exists(self._file(str(name)))  # noqa: PTH110 - Path's own raises without permission

    def read(self, name: str, targets: Sequence[np.ndarray]) -> bool:
        """Fills the contiguous arrays, and says whether they now hold what was written."""
        try:
            with self._file(name).open("rb") as file:
                is_whole = all(file.readinto(target.data) == target.nbytes for target in targets)
                is_sound = is_whole and file.read(CHECKSUM_BYTES + 1) == _checksum(name, targets)
        except OSError:
            return False
        with contextlib.suppress(OSError):
            os.utime(self._file(name))
        return is_sound

    def write(self, name: str, parts: Sequence[np.ndarray]) -> None:
        """Does nothing if there is no room. A run goes on after a failure, as it can do without."""
        if not self.is_writable:
            return
        size, checksum = sum(part.nbytes for part in parts) + CHECKSUM_BYTES, _checksum(name, parts)
        try:
            with self._locked():
                used = self._used() - _remove(self._file(name))
                room = self._room(used)
                while self._spare and used + size > room:
                    used -= _remove(self._spare.pop())
                fits = used + size <= room
                # First, so that a kill leaves the count too high, until the next run counts again.
                self._record(used + size * fits)
                if fits:
                    with self._file(name).open("wb") as file:
                        file.writelines([*(part.data for part in parts), checksum])
        except OSError as error:
            self._stop_writing(error)

    def prune(self, wanted: Container[str]) -> int:
        """Removes what is over the budget or long unused. Returns the bytes that the run's files may take.

        `wanted` holds their names, up to the first dot.
        """
        try:
            with self._locked():
                files = self._files()
                used = sum(state.st_size for state in files.values())
                if not self._has_own_budget:
                    # A run that names no budget must not undo the hours of one that named a larger one.
                    self.budget = max(self.budget, used)
                room, oldest = self._room(used), time.time() - KEPT_SECONDS
                self._spare = []
                own = {file for file in files if file.name.partition(".")[0] in wanted}
                for file in sorted(files, key=lambda file: (file in own, files[file].st_mtime)):
                    is_spare = file not in own
                    if used > room or (is_spare and files[file].st_mtime < oldest):
                        used -= _remove(file)
                    elif is_spare:
                        self._spare.append(file)
                self._spare.reverse()
                self._record(used)
                return room
        except OSError as error:
            self._stop_writing(error)
            return 0

    def _file(self, name: str) -> Path:
        return self.folder / (name + SUFFIX)

    def _locked(self) -> filelock.AcquireReturnProxy:
        return filelock.FileLock(self.folder / "lock").acquire(LOCK_SECONDS, poll_interval=0.005)

    def _files(self) -> dict[Path, os.stat_result]:
        return {file: file.stat() for file in self.folder.glob(f"*{SUFFIX}")}

    def _used(self) -> int:
        try:
            return int(self._ledger.read_text())
        except (FileNotFoundError, ValueError):
            return sum(state.st_size for state in self._files().values())

    def _record(self, used: int) -> None:
        # In place: after a truncation, some file systems wait for the disk.
        with os.fdopen(os.open(self._ledger, os.O_WRONLY | os.O_CREAT, 0o666), "w") as ledger:
            ledger.write(f"{used:20}")
            ledger.truncate()

    def _room(self, used: int) -> int:
        return max(0, min(self.budget, (used + shutil.disk_usage(self.folder).free - RESERVED_BYTES) // 2))

    def _stop_writing(self, error: OSError) -> None:
        self.is_writable = False
        say(
            f"note: no more features are cached, as {self.folder} cannot be written ({error}). "
            "REFSEG_FAST_CACHE names another folder"
        )


def _checksum(name: str, parts: Sequence[np.ndarray]) -> bytes:
    total = zlib.crc32(name.encode())
    for part in parts:
        total = zlib.crc32(part.data, total)
    return total.to_bytes(CHECKSUM_BYTES)


def _remove(file: Path) -> int:
    """Returns the bytes that this has freed."""
    try:
        size = file.stat().st_size
        file.unlink()
    except FileNotFoundError:
        return 0
    return size
