"""A table as Parquet, in one file or in the shards of the Hugging Face hub. Images may be embedded."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from refseg_fast.data.cache_folder import extracted
from refseg_fast.data.formats.spellings import plain_name
from refseg_fast.data.formats.table import Entry, TableSource, from_cells, has_our_columns
from refseg_fast.errors import InputError

_ROWS_AT_A_TIME = 16
_BUFFER = 1 << 20


class ParquetSource(TableSource):
    suffixes = (".parquet",)
    has_shards = True
    row_name = "row"

    @classmethod
    def reads(cls, file: Path) -> bool:
        return has_our_columns(column_names(file))

    def has_splits(self) -> bool:
        # Without the column, there is no need to read the images.
        has_column = any("split" in map(plain_name, column_names(file)) for file in self.splits)
        return super().has_splits() if has_column else any(self.splits.values())

    def entries(self, file: Path) -> Iterator[tuple[int, Entry]]:
        import pyarrow.parquet

        try:
            # Without a buffer, a row group's images would all be read at once.
            with pyarrow.parquet.ParquetFile(file, buffer_size=_BUFFER, pre_buffer=False) as table:
                batches = table.iter_batches(_ROWS_AT_A_TIME, use_threads=False)
                yield from enumerate((entry for batch in batches for entry in batch.to_pylist()), 1)
        except (pyarrow.ArrowException, OSError, ValueError) as error:
            raise InputError(f"{file} cannot be read ({error}): fetch it again") from None

    def normalised(self, entry: Entry) -> Entry:
        entry = super().normalised(entry)
        files = {key: _file(entry.get(key)) for key in ("image", "mask", "ignore")}
        # Other columns may hold images too, which must not stay in memory.
        rest = {key: value for key, value in entry.items() if not isinstance(value, bytes | dict)}
        return from_cells(rest | files)


def column_names(file: Path) -> list[str]:
    """None of them for a file that is not Parquet."""
    try:
        with file.open("rb") as opened:
            if opened.read(4) != b"PAR1":
                return []
        import pyarrow.parquet

        return pyarrow.parquet.read_schema(file).names
    except (OSError, ValueError):
        return []


def _file(cell: Any) -> Any:
    """The hub stores an image as its `bytes`, or else its `path`."""
    if isinstance(cell, dict) and "bytes" in cell:
        cell = cell["bytes"] or cell.get("path")
    return extracted(cell) if isinstance(cell, bytes) else cell
