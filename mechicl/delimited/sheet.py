"""From text to a header and rows of cells."""

import csv
import io
import re
import unicodedata
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import TypeAlias

from mechicl.errors import UserError

# A line number and its cells. The garbage collector soon leaves tuples alone, and lists would
# double the time to read.
Row: TypeAlias = tuple[int, tuple[str, ...]]

_DELIMITERS = ",;\t|"
_HEADER_SEARCH_ROWS = 100
# What people, pandas and R call a column of row labels.
_INDEX_NAME = re.compile(r"|#|index|row|level_\d+|unnamed: [\d.]+|\.\.\.\d+")


@dataclass(frozen=True)
class Sheet:
    """Stripped cells, as many in each row as in the header.

    `names` is the header as written. `repeats` are the later lines that give it again, which are
    not among the rows. `path` names the text in messages.
    """

    path: str | Path
    delimiter: str
    names: tuple[str, ...]
    rows: list[Row]
    repeats: list[int]

    @property
    def header(self) -> list[str]:
        return [folded(name) for name in self.names]

    @property
    def index_columns(self) -> list[int]:
        return [column for column, name in enumerate(self.header) if _INDEX_NAME.fullmatch(name)]

    def column(self, name: str) -> int:
        """The column of that name. Case counts only where it tells two columns apart."""
        exact = [column for column, own in enumerate(self.names) if own == name]
        found = exact or [column for column, own in enumerate(self.header) if own == folded(name)]
        if len(found) != 1:
            raise UserError(f"{self.path} has {len(found) or 'no'} columns named {name!r}.")
        return found[0]

    def cells(self, column: int) -> list[str]:
        return [row[column] for _, row in self.rows]

    def error(self, row: int, problem: str) -> UserError:
        return UserError(f"{self.path}, line {self.rows[row][0]}: {problem}")


def folded(name: str) -> str:
    """A column's name without its case and spacing."""
    return unicodedata.normalize("NFC", " ".join(name.lower().split()))


def parse_sheet(
    text: str,
    path: str | Path,
    is_header: Callable[[list[str]], bool],
    wanted: str,
    advice: str = "",
) -> Sheet:
    """The header is the first row whose folded cells `is_header` accepts. It settles the delimiter.

    If there is none, the message says what was `wanted`, lists the columns and gives the `advice`.
    """
    rejected = []
    try:
        for delimiter in _DELIMITERS:
            reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
            rows = ((reader.line_num, tuple(map(str.strip, row))) for row in reader)
            for _, cells in islice(rows, _HEADER_SEARCH_ROWS):
                if is_header([folded(cell) for cell in cells]):
                    return _below(cells, rows, path, delimiter)
                rejected.append(cells)
    except csv.Error as error:
        raise UserError(f"{path} cannot be read as CSV: {error}.") from None
    problem = f"{path} has no header row with {wanted}."
    likeliest = max(rejected, key=_count_of_words, default=())
    if _count_of_words(likeliest):
        columns = ", ".join(repr(name) for name in likeliest if name)
        problem += f" Its columns are {columns}. {advice}"
    raise UserError(problem.rstrip())


def _count_of_words(cells: tuple[str, ...]) -> int:
    return sum(cell[:1].isalpha() for cell in cells)


def _below(names: tuple[str, ...], rows: Iterator[Row], path: str | Path, delimiter: str) -> Sheet:
    header, first = [name.lower() for name in names if name], names[0].lower()
    body, repeats = [], []
    for line, row in rows:
        if not any(row):
            continue
        # The first cell spares most rows the whole comparison.
        if row[0].lower() == first and [cell.lower() for cell in row if cell] == header:
            repeats.append(line)
        else:
            body.append((line, row))
    if not body:
        raise UserError(f"{path} has a header and no rows.")
    return Sheet(path, delimiter, names, _even(body, len(names), path, delimiter), repeats)


def _even(rows: list[Row], width: int, path: str | Path, delimiter: str) -> list[Row]:
    """Rows of the header's width. A short row ends in empty cells."""
    # A comma in a number pushes the row's last cell out, and that cell may well be empty. So rows
    # may end in a spare comma only if they all do.
    is_ragged = delimiter == "," and len({len(row) for _, row in rows}) > 1
    for index, (line, row) in enumerate(rows):
        if len(row) < width:
            rows[index] = line, row + ("",) * (width - len(row))
        elif len(row) > width:
            if any(row[width:]) or is_ragged:
                hint = " Quote any value that has a comma in it." if delimiter == "," else ""
                raise UserError(
                    f"{path}, line {line}: {len(row)} values under {width} columns.{hint}"
                )
            rows[index] = line, row[:width]
    return rows
