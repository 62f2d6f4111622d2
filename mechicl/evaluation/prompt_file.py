"""Predictions for prompts in a user's CSV file."""

import re
import unicodedata
import warnings
from collections import defaultdict
from difflib import get_close_matches
from math import isfinite, nan
from pathlib import Path

import numpy as np
import pandas as pd
import torch

from mechicl.delimited import Sheet, parse_sheet
from mechicl.errors import UserError
from mechicl.evaluation.predictors import PredictorLike, estimator, open_predictor
from mechicl.evaluation.scoring import predictions
from mechicl.files import read_text
from mechicl.predictor import Predictor
from mechicl.tasks import Prompts, Task
from mechicl.tasks.task import MAX_POINTS

_COLUMN = re.compile(r"([xy])[ _]?(\d*)")
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?", re.IGNORECASE | re.ASCII)
_LIKE_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
_INDEX_COLUMNS = ("", "#", "index", "row", "unnamed: 0", "prediction")


def predict_file(
    predictor: PredictorLike,
    path: str | Path,
    decimal: str | None = None,
    device: torch.device | str = "cpu",
) -> pd.DataFrame:
    """The file's rows with a `prediction`, each made from the labelled rows above it."""
    if decimal not in (None, ".", ","):
        raise UserError(f"The decimal mark is . or , and not {decimal!r}.")
    table = parse_prompts(read_text(path), path, decimal)
    xs, ys = points_of(table)
    opened = open_predictor(predictor, device)
    if isinstance(opened, str):
        opened = estimator(opened, Task.parse({"dim": xs.shape[1]}))  # affine: fit an intercept
    prompts = (
        table.groupby("prompt", sort=False).indices
        if "prompt" in table
        else {"": np.arange(len(table))}
    )
    try:
        result = _predict_rows(opened, xs, ys, list(prompts.values()))
    except UserError as error:
        raise UserError(f"{path}, from line {table.attrs['first_line']}: {error}") from None
    origin = getattr(opened, "origin", None)
    if (
        origin
        and max(int(ys[rows[:-1], 0].isfinite().sum()) for rows in prompts.values())
        >= origin.trained_points
    ):
        warnings.warn(
            f"{path} has a prompt longer than the {origin.trained_points} "
            "points that the model trained on.",
            stacklevel=1,
        )
    for name, column in zip(table.filter(regex="^y"), result.T, strict=True):
        table[name.replace("y", "prediction")] = column.numpy()
    return table


def points_of(table: pd.DataFrame) -> tuple[torch.Tensor, torch.Tensor]:
    xs, ys = (torch.tensor(table.filter(regex=f"^{letter}").to_numpy()) for letter in "xy")
    return xs, ys


def _predict_rows(
    predictor: Predictor, xs: torch.Tensor, ys: torch.Tensor, prompts: list[np.ndarray]
) -> torch.Tensor:
    labelled = ~ys[:, 0].isnan().numpy()
    # A prompt's labelled rows are one sequence. A query is the labelled rows above it, then itself.
    by_length: dict[tuple[int, bool], list[tuple[np.ndarray, np.ndarray]]] = defaultdict(list)
    for rows in prompts:
        context, queries = rows[labelled[rows]], rows[~labelled[rows]]
        if len(context) > MAX_POINTS:
            raise UserError(f"a prompt has {len(context)} pairs, and the limit is {MAX_POINTS}.")
        if len(context):
            by_length[len(context), False].append((context, queries[:0]))
        for index, count in enumerate(np.searchsorted(context, queries)):
            by_length[count + 1, True].append((context[:count], queries[index : index + 1]))
    result, ys = torch.empty_like(ys), ys.nan_to_num(0.0)
    for (length, is_query), sequences in by_length.items():
        size, kept = max(1, 2**18 // length), slice(-1 if is_query else 0, None)
        for start in range(0, len(sequences), size):
            batch = torch.tensor(
                np.stack([np.concatenate(s) for s in sequences[start : start + size]])
            )
            asked = Prompts(xs[batch], ys[batch], ys[batch])
            result[batch[:, kept]] = predictions("The predictor", predictor, asked)[:, kept]
    return result


def parse_prompts(text: str, path: str | Path, decimal: str | None = None) -> pd.DataFrame:
    """Columns `prompt` if the file has it, then the inputs, then the labels (NaN in a query)."""

    def is_header(cells: list[str]) -> bool:
        return {match[1] for match in map(_COLUMN.fullmatch, cells) if match} == {"x", "y"}

    sheet = parse_sheet(text, path, is_header, "the columns x (or x1, x2, ...) and y")
    columns = _numeric_columns(sheet.header, path)
    decimal = decimal or _decimal_mark(sheet, list(columns.values()), path)
    labels = [index for name, index in columns.items() if name[0] == "y"]
    values = []
    for line, row in sheet.rows:
        is_query = not any(row[index] for index in labels)
        values.append(
            [
                nan if is_query and name[0] == "y" else _number(row[i], decimal, path, line, name)
                for name, i in columns.items()
            ]
        )
    table = pd.DataFrame(values, columns=list(columns))
    if "prompt" in sheet.header:
        table.insert(0, "prompt", _prompt_names(sheet, path))
    table.attrs["first_line"] = sheet.rows[0][0]
    return table


def _prompt_names(sheet: Sheet, path: str | Path) -> list[str]:
    """A slip in one name would split a prompt in two, so names that nearly match are refused."""
    index, names = sheet.header.index("prompt"), []
    spellings: dict[str, str] = {}
    for line, row in sheet.rows:
        name = unicodedata.normalize("NFC", row[index])
        if not name:
            raise UserError(f"{path}, line {line}: prompt is empty. Fill it in on every row.")
        first = spellings.setdefault(
            unicodedata.normalize("NFKC", name).casefold().rstrip("."), name
        )
        if first != name:
            raise UserError(
                f"{path}, line {line}: is the prompt {name!r} the same as {first!r}? "
                "Spell them alike, or rename one."
            )
        names.append(name)
    return names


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
    cells = [(line, row[index]) for line, row in sheet.rows for index in columns]
    marked = {mark: [(line, cell) for line, cell in cells if mark in cell] for mark in ".,"}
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


def _number(cell: str, decimal: str, path: str | Path, line: int, column: str) -> float:
    text = cell.replace("\N{MINUS SIGN}", "-")
    if decimal == ",":
        text = text.translate(str.maketrans(",.", ".,"))
    if not (_NUMBER.fullmatch(text) and isfinite(float(text))):
        hint = " For a query, leave the label empty." * (column[0] == "y")
        problem = f"{cell!r} is not a finite number" if cell else "is empty"
        raise UserError(f"{path}, line {line}: {column} {problem}.{hint}")
    return float(text)
