"""Files that are one JSON document, which may be too large to parse just to learn its layout."""

import json
import mmap
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from refseg_fast.errors import InputError

_AN_OBJECT = re.compile(rb"(?:\xef\xbb\xbf)?\s*\{")
_SHOWN_BYTES = 4096


def first_list(file: Path, *keys: str) -> tuple[str, bytes]:
    """Which of the keys comes first in a JSON object with a list for its value, and how that list starts."""
    pattern = re.compile(rb'"(%s)"\s*:\s*\[' % "|".join(keys).encode())
    try:
        with file.open("rb") as opened, mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ) as content:
            found = _AN_OBJECT.match(content) and pattern.search(content)
            if found:
                return found[1].decode(), content[found.end() : found.end() + _SHOWN_BYTES]
    except (OSError, ValueError):  # An empty file cannot be mapped.
        pass
    return "", b""


def read_json(
    file: Path, compact: Callable[[dict[str, Any]], Any] | None = None, encoding: str = "utf-8-sig"
) -> Any:
    """`compact` replaces each object as soon as it is parsed."""
    try:
        return json.loads(file.read_bytes().decode(encoding), object_hook=compact)
    except UnicodeDecodeError:
        raise InputError(f"{file} is not UTF-8 text: save it as UTF-8") from None
    except json.JSONDecodeError as error:
        raise InputError(
            f"{file}, line {error.lineno}: not JSON ({error.msg}): mend it, or export it again"
        ) from None
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"{file} cannot be read ({error}): export it again") from None
