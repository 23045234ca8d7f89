"""Identifies the C++ sources that a build came from. setup.py runs this file on its own."""

import hashlib
from pathlib import Path


def source_digest(csrc: Path) -> str:
    digest = hashlib.sha256()
    for path in sorted(csrc.rglob("*")):
        if path.suffix in (".h", ".cpp", ".cu", ".cuh"):
            digest.update(path.read_bytes())
    return digest.hexdigest()[:16]
