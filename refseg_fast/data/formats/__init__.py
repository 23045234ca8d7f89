"""The layouts that `--data` reads, one reader a file."""

from refseg_fast.data.formats.json_lines import JsonLinesSource
from refseg_fast.data.formats.refer import ReferSource
from refseg_fast.data.formats.referit import ReferItSource
from refseg_fast.data.formats.source import Source

# The first that finds a dataset reads it. JSON Lines takes any file, so it stays last.
FORMATS: list[type[Source]] = [
    ReferSource,
    ReferItSource,
    JsonLinesSource,
]
