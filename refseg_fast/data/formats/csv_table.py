"""A table as CSV, as spreadsheets and pandas save it."""

import collections
import csv
import itertools
from collections.abc import Iterator
from pathlib import Path

from refseg_fast.data.formats.spellings import plain_name
from refseg_fast.data.formats.table import MAX_LINE, Entry, TableSource, from_cells, has_our_columns
from refseg_fast.errors import InputError

DELIMITERS = ",;\t|"
_LINES_ABOVE_THE_HEADER = 20
_LONGEST_HEADER = 1 << 16


class CsvSource(TableSource):
    suffixes = (".csv", ".tsv")

    @classmethod
    def reads(cls, file: Path) -> bool:
        return _header(file) is not None

    def entries(self, file: Path) -> Iterator[tuple[int, Entry]]:
        if (header := _header(file)) is None:
            raise InputError(f"{file} has no header with the columns image, text and mask: add one")
        above, delimiter = header
        csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))
        number = above + 1
        try:
            with file.open(encoding="utf-8-sig", newline="") as opened:
                lines = itertools.islice(opened, above, None)
                rows = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
                names = _names(next(rows))
                number = above + rows.line_num + 1
                for row in rows:
                    cells = [cell.strip() for cell in row]
                    if any(cells) and cells != names:
                        yield number, _entry(names, cells)
                    number = above + rows.line_num + 1
        except UnicodeDecodeError:
            raise InputError(f'{file} is not UTF-8 text: save it as "CSV UTF-8"') from None
        except csv.Error as error:
            raise self.error(file, number, f"not CSV ({error}): check its quotation marks") from None
        except InputError as error:
            raise self.error(file, number, error) from None

    def normalised(self, entry: Entry) -> Entry:
        return from_cells(super().normalised(entry))


def _header(file: Path) -> tuple[int, str] | None:
    """How many lines lie above it, and its delimiter."""
    try:
        with file.open(encoding="utf-8-sig", errors="replace") as opened:
            lines = opened.read(_LONGEST_HEADER).split("\n")[:_LINES_ABOVE_THE_HEADER]
        for (above, line), delimiter in itertools.product(enumerate(lines), DELIMITERS):
            if has_our_columns(next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))):
                return above, delimiter
    except (OSError, csv.Error):
        pass
    return None


def _names(row: list[str]) -> list[str]:
    for name, count in collections.Counter(map(plain_name, row)).items():
        if name and count > 1:
            raise InputError(f'two columns are called "{name}": rename one')
    return [name.strip() for name in row]


def _entry(names: list[str], cells: list[str]) -> Entry:
    if any(cells[len(names) :]):
        raise InputError(
            f"{len(cells)} cells under {len(names)} columns: put a phrase or a polygon in quotation marks"
        )
    return {name: cell for name, cell in zip(names, cells, strict=False) if cell}
