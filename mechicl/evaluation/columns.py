"""Which columns of a table bound which. Names decide, and never the order of the columns."""

import pandas as pd

from mechicl.errors import UserError

# What plain `low` and `high` bound in mechicl's tables. Where a table has several, the earliest.
_MAIN_MEASURES = (
    *("recovered", "increase", "score", "kept", "change", "gap", "weight", "correlation", "pull"),
    *("share", "r2", "prediction", "miss", "agreement", "value", "accuracy", "error"),
)
_PREFIXES = {"error_rate": "rate"}


def bounds_of(table: pd.DataFrame, column: str) -> tuple[str, str] | None:
    """The names of a column's lower and upper bounds, or None if it has no interval."""
    if own := _own_bounds(table, column):
        return own
    has_plain_bounds = "low" in table and "high" in table
    return ("low", "high") if has_plain_bounds and column == main_measure(table) else None


def main_measure(table: pd.DataFrame) -> str | None:
    """The column that `low` and `high` bound, or else the first with bounds of its own."""
    with_own = [name for name in table if _own_bounds(table, name)]
    if "low" not in table or "high" not in table:
        return with_own[0] if with_own else None
    for name in _MAIN_MEASURES:
        if name in table and name not in with_own:
            return name
    # A user's own measure is known by lying between the bounds.
    inside = [
        name
        for name, values in table.select_dtypes("number").items()
        if name not in with_own
        and not name.endswith(("low", "high"))
        and not ((values < table["low"]) | (values > table["high"])).any()
    ]
    inside = list(table[inside].select_dtypes("float")) or inside
    if len(inside) != 1:
        raise UserError(
            "It is unclear which column low and high belong to. Name them after it, as in "
            "loss_low and loss_high."
        )
    return inside[0]


def _own_bounds(table: pd.DataFrame, column: str) -> tuple[str, str] | None:
    prefix = _PREFIXES.get(column, column)
    low, high = f"{prefix}_low", f"{prefix}_high"
    return (low, high) if low in table and high in table else None
