"""How the language-model experiments' tables are drawn and put into words."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from mechicl.report.figures import curves


def _late(table: pd.DataFrame) -> pd.DataFrame:
    return table[table["k"] >= (table["k"].max() + 1) // 2]


def _with_levels(table: pd.DataFrame, by: str, levels: dict[str, str]) -> pd.DataFrame:
    """Add columns that hold reference levels as series of their own."""
    lines = [
        table.assign(**{by: name}, accuracy=table[column], low=np.nan)
        for column, name in levels.items()
    ]
    return pd.concat([table, *lines])


def reversed_findings(table: pd.DataFrame) -> Iterator[str]:
    for words, rows in _late(table).groupby("words", sort=False):
        means = rows.groupby("answer", sort=False)["accuracy"].mean()
        yield (
            f"{words}, over the later half of the prompt: "
            + "; ".join(f"{a} {v:.2f}" for a, v in means.items())
            + "."
        )


def synthetic(table: pd.DataFrame) -> list[go.Figure]:
    levels = {"commonest_label": "commonest label so far", "chance": "chance"}
    return curves(
        _with_levels(table.assign(answer="model"), "answer", levels),
        "k",
        "accuracy",
        "answer",
        "task",
    )


def synthetic_findings(table: pd.DataFrame) -> Iterator[str]:
    for task, row in _late(table).groupby("task").mean().iterrows():
        yield (
            f"On {task}, later accuracy is {row['accuracy']:.2f}. Chance is {row['chance']:.2f}, "
            f"and the commonest label scores {row['commonest_label']:.2f}. The model's excess "
            f"over that is {row['late_excess']:+.2f} [{row['late_excess_low']:+.2f}, "
            f"{row['late_excess_high']:+.2f}]."
        )


def ambiguous(table: pd.DataFrame) -> list[go.Figure]:
    table = table.assign(panel="labels by " + table["used"] + ", " + table["measure"]).sort_values(
        "measure", kind="stable"
    )
    unused = (
        table[table["used"] != table["scored"]]
        .groupby(["panel", "k"], as_index=False)["chance"]
        .mean()
    )
    level = unused.assign(scored="chance, if unused", accuracy=unused["chance"])
    return curves(pd.concat([table, level]), "k", "accuracy", "scored", "panel")


def ambiguous_findings(table: pd.DataFrame) -> Iterator[str]:
    for (used, measure), rows in _late(table).groupby(["used", "measure"], sort=False):
        own, other = (
            rows[(rows["scored"] == used) == same][["accuracy", "chance"]].mean()
            for same in (True, False)
        )
        yield (
            f"Labels by {used}, {measure}: {own['accuracy']:.2f} on it (chance "
            f"{own['chance']:.2f}), {other['accuracy']:.2f} on the others (chance "
            f"{other['chance']:.2f})."
        )
