"""How a probe is put to a reader: its question, its caption, and the headings of its columns."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from math import inf, isfinite

import pandas as pd

from mechicl.evaluation.columns import bounds_of
from mechicl.report import heading
from mechicl.table_text import cell_text, interval_text

_MOST_LISTED = 6


@dataclass(frozen=True)
class Wording:
    """The words of a probe's page.

    `question` heads its section, and `reading` says how to read its figures. `columns` has the
    heading of each column that the page's table shows, in order.
    """

    question: str = ""
    reading: str = ""
    columns: Mapping[str, str] = field(default_factory=dict)

    def heading(self, column: str) -> str:
        """Give the words under which a column is shown."""
        return heading(column, self.columns)

    def shown(self, table: pd.DataFrame) -> pd.DataFrame:
        """Give the columns that a reader sees, under their headings, each with its interval."""
        if not self.columns:
            return table
        shown = {}
        for name in filter(table.__contains__, self.columns):
            if not (bounds := bounds_of(table, name)):
                shown[self.heading(name)] = table[name].to_numpy()
                continue
            cells = table[[name, *bounds]].set_axis([name, "low", "high"], axis=1)
            shown[f"{self.heading(name)} (95% interval)"] = [
                "" if pd.isna(row[name]) else with_interval(row, name)
                for _, row in cells.iterrows()
            ]
        return pd.DataFrame(shown)


def listed(items: Iterable[str], most: int = _MOST_LISTED) -> str:
    """As in "a, b and c". Past `most` items, the rest are counted."""
    names = list(items)
    if len(names) > most + 1:
        names = [*names[:most], f"{len(names) - most} more"]
    comma = "; " if any(", " in name for name in names) else ", "
    return " and ".join(filter(None, [comma.join(names[:-1]), *names[-1:]]))


def too_few(whether: str) -> str:
    """The sentence for what an interval leaves open."""
    return f"The prompts are too few to tell whether {whether}. Use more."


def with_values(names: Iterable[str], values: Iterable[float]) -> str:
    """As in "L1H3 (0.91) and L1H6 (0.4)"."""
    pairs = zip(names, values, strict=True)
    return listed(f"{name} ({cell_text(float(value))})" for name, value in pairs)


def with_interval(row: pd.Series, name: str, prefix: str = "") -> str:
    """As in "0.91 (0.89 to 0.93)"."""
    if row[name] == inf:
        return "no end"
    interval = interval_text(row[f"{prefix}low"], row[f"{prefix}high"])
    return f"{cell_text(row[name])} ({interval})"


def as_percent(row: pd.Series, name: str, prefix: str = "") -> str:
    """As in "91.0% (95% interval 89.2% to 93.1%)"."""
    low, high = row[f"{prefix}low"], row[f"{prefix}high"]
    if isfinite(low) and isfinite(high):
        return f"{row[name]:z.1%} (95% interval {low:z.1%} to {high:z.1%})"
    return f"{row[name]:z.1%} (the interval is open, so use more prompts)"


def short_of(kept: float, keep: float) -> Iterator[str]:
    """A caution, if a circuit keeps less on fresh prompts than its search asked for."""
    if round(kept, 3) < round(keep, 3):
        yield (
            f"That is short of the {keep:.0%} that it reached in the search. "
            "More prompts give a circuit that carries over better."
        )
