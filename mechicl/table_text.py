"""Tables as text, JSON and CSV."""

import json
import re
from math import isfinite, isnan
from typing import Any

import numpy as np
import pandas as pd

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
_LEADING_NUMBER = re.compile(r"-?(\d+\.?\d*(e[-+]?\d+)?|inf)(?=$|%| \(| ±| to )")


def cell_text(value: Any) -> str:
    """A value as people read it: a number is rounded, and a missing one is blank."""
    if isinstance(value, float | np.floating):
        if isnan(number := float(value)):
            return ""
        return f"{number:.2f}" if 1 <= abs(number) < 1e6 else f"{number:.3g}"
    return "" if value is None or value is pd.NA else str(value)


def sort_key(value: Any) -> float | None:
    """The number that a cell sorts by, as in "0.3 (median 0.1)", or None if it is words."""
    if isinstance(value, int | float) and not isinstance(value, bool):
        return None if isnan(value) else float(value)
    found = _LEADING_NUMBER.match(str(value))
    return float(found[0]) if found else None


def interval_text(low: float, high: float) -> str:
    """A 95% interval in words, either end of which may be open."""
    if isfinite(low) and isfinite(high):
        return f"{cell_text(low)} to {cell_text(high)}"
    if isfinite(low):
        return f"at least {cell_text(low)}"
    return f"at most {cell_text(high)}" if isfinite(high) else "too few prompts for an interval"


def to_json(table: pd.DataFrame) -> str:
    """One array of flat records. pandas' own writer would round small errors to 0."""

    def finite(value: Any) -> Any:
        return None if isinstance(value, float) and not isfinite(value) else value

    records = table.to_dict("records")
    return json.dumps([{key: finite(value) for key, value in row.items()} for row in records])


def to_csv(table: pd.DataFrame, digits: int | None = None) -> str:
    """The table as CSV. Text that a spreadsheet would run as a formula gets an apostrophe first."""

    def inert(value: Any) -> Any:
        return (
            f"'{value}" if isinstance(value, str) and value.startswith(_FORMULA_STARTS) else value
        )

    safe = table.rename(columns=inert)
    for place, (_, values) in enumerate(table.items()):
        if not pd.api.types.is_numeric_dtype(values):
            safe.isetitem(place, values.map(inert))
    return safe.to_csv(index=False, lineterminator="\n", float_format=digits and f"%.{digits}g")
