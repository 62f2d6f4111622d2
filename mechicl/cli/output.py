"""Tables go to stdout, and everything else to stderr."""

import sys

import pandas as pd

from mechicl.report.tables import cell_text, to_csv, to_json


def note(message: str) -> None:
    if message:
        print(message, file=sys.stderr)


def show(
    table: pd.DataFrame, as_json: bool, as_csv: bool, readable: pd.DataFrame | None = None
) -> None:
    """`readable` is a shorter form of the table, for people."""
    if as_json:
        print(to_json(table))
    elif as_csv:
        print(to_csv(table), end="")
    else:
        table = table if readable is None else readable
        columns = []
        for name, values in table.items():
            cells = [str(name), *map(cell_text, values)]
            align = str.rjust if pd.api.types.is_numeric_dtype(values) else str.ljust
            width = max(map(len, cells))
            columns.append([align(cell, width) for cell in cells])
        print("\n".join("  ".join(row).rstrip() for row in zip(*columns, strict=True)))
