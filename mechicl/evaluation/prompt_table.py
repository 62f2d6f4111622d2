"""Reading prompts from CSV text."""

import re
import unicodedata
import warnings
from difflib import get_close_matches
from math import nan
from pathlib import Path

import numpy as np
import pandas as pd
import torch

from mechicl.delimited import Sheet, parse_sheet
from mechicl.errors import UserError

_COLUMN = re.compile(r"([xy])[ _]?(\d*)")
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?", re.IGNORECASE | re.ASCII)
_LIKE_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
_INDEX_COLUMNS = ("", "#", "index", "row", "unnamed: 0", "prediction")


def points_of(table: pd.DataFrame) -> tuple[torch.Tensor, torch.Tensor]:
    xs, ys = (torch.tensor(table.filter(regex=f"^{letter}").to_numpy()) for letter in "xy")
    return xs, ys


def parse_prompts(text: str, path: str | Path, decimal: str | None = None) -> pd.DataFrame:
    """Columns `prompt` if the file has it, then the inputs, then the labels (NaN in a query)."""

    def is_header(cells: list[str]) -> bool:
        return {match[1] for match in map(_COLUMN.fullmatch, cells) if match} == {"x", "y"}

    sheet = parse_sheet(text, path, is_header, "the columns x (or x1, x2, ...) and y")
    columns = _numeric_columns(sheet.header, path)
    decimal = decimal or _decimal_mark(sheet, list(columns.values()), path)
    cells = {name: [row[index] for _, row in sheet.rows] for name, index in columns.items()}
    labelled = np.any([[*map(bool, cells[name])] for name in cells if name[0] == "y"], axis=0)
    table = pd.DataFrame({name: _numbers(texts, decimal) for name, texts in cells.items()})
    wrong = ~np.isfinite(table.to_numpy())
    wrong[np.ix_(~labelled, table.columns.str.startswith("y"))] = False
    for row, column in np.argwhere(wrong)[:1]:
        name = table.columns[column]
        problem = f"{cell!r} is not a finite number" if (cell := cells[name][row]) else "is empty"
        hint = " For a query, leave the label empty." * (name[0] == "y")
        raise UserError(f"{path}, line {sheet.rows[row][0]}: {name} {problem}.{hint}")
    if "prompt" in sheet.header:
        table.insert(0, "prompt", _prompt_names(sheet, path))
    table.attrs["first_line"] = sheet.rows[0][0]
    return table


def _prompt_names(sheet: Sheet, path: str | Path) -> list[str]:
    """A slip in one name would split a prompt in two, so names that nearly match are refused."""
    index = sheet.header.index("prompt")
    names: dict[str, str] = {}
    spellings: dict[str, str] = {}
    for line, row in sheet.rows:
        if row[index] in names:
            continue
        name = names[row[index]] = unicodedata.normalize("NFC", row[index])
        if not name:
            raise UserError(f"{path}, line {line}: prompt is empty. Fill it in on every row.")
        plain = unicodedata.normalize("NFKC", name).casefold().rstrip(".")
        if (first := spellings.setdefault(plain, name)) != name:
            raise UserError(
                f"{path}, line {line}: is the prompt {name!r} the same as {first!r}? "
                "Spell them alike, or rename one."
            )
    return [names[row[index]] for _, row in sheet.rows]


def _numeric_columns(header: list[str], path: str | Path) -> dict[str, int]:
    found: dict[str, list[tuple[int, int]]] = {"x": [], "y": []}
    for index, name in enumerate(header):
        if match := _COLUMN.fullmatch(name):
            found[match[1]].append((int(match[2] or -1), index))
        elif name == "prompt":
            if header.count(name) > 1:
                raise UserError(f"{path} has two prompt columns.")
        elif get_close_matches(name, ["prompt"]):
            raise UserError(f"{path} has a column {name!r}. If it groups the rows, name it prompt.")
        elif name not in _INDEX_COLUMNS:
            warnings.warn(f"{path}: the column {name!r} is not used.", stacklevel=1)
    columns: dict[str, int] = {}
    for letter, entries in found.items():
        numbers = [number for number, _ in sorted(entries)]
        if numbers not in ([-1], *(list(range(n, n + len(numbers))) for n in (0, 1))):
            names = ", ".join(header[index] for _, index in entries)
            raise UserError(
                f"{path} has the columns {names}. "
                f"Use {letter}, or {letter}1, {letter}2, ... with no gap or repeat."
            )
        columns |= {f"{letter}{n if n >= 0 else ''}": index for n, index in sorted(entries)}
    return columns


def _decimal_mark(sheet: Sheet, columns: list[int], path: str | Path) -> str:
    marked = {
        mark: [(line, row[i]) for line, row in sheet.rows for i in columns if mark in row[i]]
        for mark in ".,"
    }
    if marked["."] and marked[","]:
        (line, comma), (other, point) = marked[","][0], marked["."][0]
        raise UserError(
            f"{path} has {comma!r} on line {line} and {point!r} on line {other}. "
            "Use one decimal mark, and no thousands separators."
        )
    # In a file with semicolons even a point may group thousands.
    doubtful = marked[","] or (marked["."] if sheet.delimiter == ";" else [])
    if doubtful and all(_LIKE_THOUSANDS.fullmatch(cell) for _, cell in doubtful):
        line, cell = doubtful[0]
        raise UserError(
            f"{path}, line {line}: {cell!r} may be a decimal or a number of thousands. "
            "Give the decimal mark with --decimal, or remove the thousands separators."
        )
    return "," if marked[","] else "."


def _numbers(cells: list[str], decimal: str) -> list[float]:
    """NaN for what is not a number."""
    marks = str.maketrans("\N{MINUS SIGN},.", "-.," if decimal == "," else "-,.")
    texts = (
        cells
        if decimal == "." and all(map(str.isascii, cells))
        else [c.translate(marks) for c in cells]
    )
    return [float(text) if _NUMBER.fullmatch(text) else nan for text in texts]
