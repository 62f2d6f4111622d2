"""Tables go to stdout, and everything else to stderr."""

import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, TextIO

import pandas as pd
from rich.cells import cell_len

from mechicl.store.run import BUNDLED, MANIFEST, bundled_names, find_run, split_step
from mechicl.table_text import cell_text, to_csv, to_json
from mechicl.tasks import Task

if TYPE_CHECKING:
    from mechicl.evaluation import Results
    from mechicl.report.page import Document

_SCREENFUL = 20


def _write(stream: TextIO, text: str) -> None:
    """A reader that stops early, as `head` does, is no error, and the command goes on."""
    try:
        print(text, end="", file=stream, flush=True)
    except BrokenPipeError:
        # Python flushes once more as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def note(message: str) -> None:
    if message:
        _write(sys.stderr, f"{message}\n")


def say(answer: str) -> None:
    """A command's result, where that is sentences and no table."""
    _write(sys.stdout, f"{answer}\n")


def note_bundled(names: Iterable[str]) -> None:
    """Say which model is meant, wherever a name is that of a bundled one."""
    for name in dict.fromkeys(str(split_step(name)[0]) for name in names):
        if name not in bundled_names():
            continue
        own = Path("runs", name)
        if not is_bundled(name):
            note(f"{name} is your run in ./{name}, and not the bundled model of that name.")
        elif (own / MANIFEST).exists():
            note(f"{name} is the model bundled with mechicl. For your own run, write {own}.")
        else:
            note(f"{name} is the model bundled with mechicl.")


def is_bundled(name: str) -> bool:
    return find_run(name).parent == BUNDLED


@contextmanager
def page_first(
    document: Callable[[], "Document"], out: Path | None, figures: Path | None = None
) -> Iterator[None]:
    """Write the page and its figures before the block prints, so as not to wait on a pipe's reader.

    The block runs even if they cannot be written, so that the results are not lost.
    """
    notes = []
    try:
        if out or figures:
            made = document()
            if out:
                notes.append(f"Report: {made.save(out)}")
            if figures:
                notes.append(_about_figures(made.save_figures(figures), figures))
    finally:
        yield
        note("\n".join(notes))


def _about_figures(files: list[Path], folder: Path) -> str:
    names = list(dict.fromkeys(file.stem for file in files))
    if not names:
        return f"This page has no figures, so none were saved in {folder}."
    listed = "".join(f"\n  {name}" for name in names) if len(names) <= _SCREENFUL else ""
    return f"Figures: {len(names)} in {folder}, each as SVG, PDF and CSV.{listed}"


def show(
    table: pd.DataFrame, as_json: bool, as_csv: bool, readable: pd.DataFrame | None = None
) -> None:
    """`readable` is a shorter form of the table, for people."""
    if as_json:
        text = f"{to_json(table)}\n"
    elif as_csv:
        text = to_csv(table)
    else:
        text = _aligned(table if readable is None else readable)
    _write(sys.stdout, text)


def show_summary(results: "Results", as_json: bool, as_csv: bool) -> None:
    """A row for each test, and then what its numbers are."""
    from mechicl.report.summary import for_terminal

    readable, order = for_terminal(results)
    show(results.summary, as_json, as_csv, readable)
    note_errors([results.task])
    if not (as_json or as_csv):
        note(order)


def note_errors(tasks: Iterable[Task | None]) -> None:
    """Say what the errors in a table are, and what they are divided by."""
    from mechicl.report.page import about_errors

    kinds = {about_errors(task): task for task in tasks if task}
    for sentence, task in kinds.items():
        note(sentence if len(kinds) == 1 else f"For tasks such as {task.describe()}: {sentence}")


def sorted_if_long(
    table: pd.DataFrame, by: str, within: list[str], ascending: bool = True
) -> pd.DataFrame:
    """A table that would scroll out of sight, sorted within groups that keep their order."""
    if len(table) <= _SCREENFUL:
        return table
    groups = table.groupby(within, sort=False, dropna=False)
    return pd.concat(rows.sort_values(by, ascending=ascending, kind="stable") for _, rows in groups)


def _aligned(table: pd.DataFrame) -> str:
    columns = []
    for name, values in table.items():
        cells = [str(name), *map(cell_text, values)]
        widths = list(map(cell_len, cells))  # a Chinese or Japanese character takes two columns
        widest, is_number = max(widths), pd.api.types.is_numeric_dtype(values)
        padded = zip(cells, (" " * (widest - width) for width in widths), strict=True)
        columns.append([gap + cell if is_number else cell + gap for cell, gap in padded])
    return "".join("  ".join(row).rstrip() + "\n" for row in zip(*columns, strict=True))
