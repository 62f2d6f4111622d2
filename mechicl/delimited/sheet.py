"""CSV and its relatives, as people and spreadsheets save them."""

import csv
import io
from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from mechicl.errors import UserError

_HEADER_SEARCH_ROWS = 100


@dataclass(frozen=True)
class Sheet:
    """Stripped cells. The header is in lower case, and each row comes with its line number."""

    delimiter: str
    header: list[str]
    # Tuples, which the garbage collector soon leaves alone. Lists would double the time to read.
    rows: list[tuple[int, tuple[str, ...]]]


def parse_sheet(
    text: str, path: str | Path, is_header: Callable[[list[str]], bool], wanted: str
) -> Sheet:
    """The header is the first row that `is_header` accepts, and it settles the delimiter.

    `path` names the text in messages.
    """
    try:
        for delimiter in ",;\t|":
            reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
            rows = ((reader.line_num, tuple(map(str.strip, row))) for row in reader)
            for _, cells in islice(rows, _HEADER_SEARCH_ROWS):
                header = [cell.lower() for cell in cells]
                if is_header(header):
                    body = [(line, row) for line, row in rows if any(row) and row != cells]
                    return _checked(Sheet(delimiter, header, body), path)
    except csv.Error as error:
        raise UserError(f"{path} cannot be read as CSV: {error}.") from None
    raise UserError(f"{path} has no header row with {wanted}.")


def _checked(sheet: Sheet, path: str | Path) -> Sheet:
    if not sheet.rows:
        raise UserError(f"{path} has a header and no rows.")
    width = len(sheet.header)
    for index, (line, row) in enumerate(sheet.rows):
        if any(row[width:]):
            hint = " Quote any value that has a comma in it." * (sheet.delimiter == ",")
            raise UserError(f"{path}, line {line}: {len(row)} values under {width} columns.{hint}")
        if len(row) < width:
            sheet.rows[index] = line, row + ("",) * (width - len(row))
    return sheet
