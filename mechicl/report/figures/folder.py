"""A folder of figures for a paper, in which mechicl replaces only what it wrote itself."""

import json
import os
from collections.abc import Mapping
from contextlib import suppress
from itertools import count
from pathlib import Path

import plotly.graph_objects as go

from mechicl.errors import UserError
from mechicl.files import checksum, user_path, write_atomically
from mechicl.report.figures.data import figure_table
from mechicl.report.figures.rendering import render, require_renderer
from mechicl.table_text import to_csv

# For each file that mechicl wrote, its checksum and the page that it came from.
RECORD = ".mechicl-figures.json"


def require_figures(folder: str | Path) -> None:
    """Refuse, before any long work, if figures could not then be saved in `folder`."""
    _require_writable(user_path(folder))
    require_renderer()


def _require_writable(folder: Path) -> None:
    nearest = next(each for each in (folder, *folder.absolute().parents) if os.path.lexists(each))
    if not nearest.is_dir():
        raise UserError(f"Figures go in a folder, and {nearest} is a file.")
    if not os.access(nearest, os.W_OK | os.X_OK):
        raise UserError(f"Figures cannot be saved, because you may not write in {nearest}.")


def save_figures(
    figures: Mapping[str, go.Figure], folder: str | Path, *, source: str = ""
) -> list[Path]:
    """Write NAME.svg, NAME.pdf and NAME.csv for each figure by name, and return the paths.

    A file is replaced only if mechicl wrote it for the same `source`, and it has not changed
    since. Otherwise the new files take the next free name, such as NAME-2. Nothing is deleted.
    """
    folder = user_path(folder)
    _require_writable(folder)
    if not (isinstance(figures, Mapping) and all(map(_is_figure, figures.values()))):
        raise UserError('Give the figures by name, as in {"errors": curves(...)[0]}.')
    for name in figures:
        if not (isinstance(name, str) and name) or Path(name).name != name:
            raise UserError(f"{name!r} cannot be the name of a figure's files.")
    if not figures:
        return []
    images = render(list(figures.values()))
    record, written = _read_record(folder), []

    def is_free(path: Path) -> bool:
        if not os.path.lexists(path):
            return True
        is_plain = path.is_file() and not path.is_symlink() and path not in written
        return is_plain and record.get(path.name) == [checksum(path.read_bytes()), source]

    try:
        for (name, figure), contents in zip(figures.items(), images, strict=True):
            contents["csv"] = to_csv(figure_table(figure)).encode("utf-8-sig")
            for number in count(1):
                stem = name if number == 1 else f"{name}-{number}"
                files = {folder / f"{stem}.{kind}": content for kind, content in contents.items()}
                if all(map(is_free, files)):
                    break
            for path, content in files.items():
                written.append(write_atomically(path, content))
                record[path.name] = [checksum(content), source]
    finally:
        write_atomically(folder / RECORD, json.dumps(record, indent=1))
    return written


def _is_figure(value: object) -> bool:
    return isinstance(value, go.Figure)


def _read_record(folder: Path) -> dict[str, list[str]]:
    """Without a record that can be read, every file counts as the user's."""
    with suppress(OSError, ValueError):
        if isinstance(record := json.loads((folder / RECORD).read_bytes()), dict):
            return record
    return {}
