"""How each probe's table is drawn and put into words."""

from collections.abc import Callable, Iterator
from typing import TypeAlias

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from mechicl.probes.algorithms import preference_summary
from mechicl.probes.comparison import FAR
from mechicl.report.figures import COLOURS, curves, dots, heatmaps
from mechicl.report.tables import cell_text as number
from mechicl.report.tables import interval_text

Draw: TypeAlias = Callable[[pd.DataFrame], list[go.Figure]]


def head_names(table: pd.DataFrame, prefix: str = "") -> pd.Series:
    return "L" + table[f"{prefix}layer"].astype(str) + "H" + table[f"{prefix}head"].astype(str)


def head_grid(table: pd.DataFrame) -> list[go.Figure]:
    return heatmaps(table, "head", "layer", "score")


def head_findings(table: pd.DataFrame) -> Iterator[str]:
    top = table.nlargest(5, "score")
    scores = ", ".join(
        f"{name} {number(s)}" for name, s in zip(head_names(top), top["score"], strict=True)
    )
    yield f"The highest scores: {scores}." + (
        f" Chance is {number(top['chance'].iloc[0])}." if "chance" in top else ""
    )


def between_heads(value: str) -> Draw:
    def draw(table: pd.DataFrame) -> list[go.Figure]:
        named = table.assign(sender=head_names(table, "from_"), receiver=head_names(table))
        return heatmaps(named, "sender", "receiver", value, "kind")

    return draw


def patches(table: pd.DataFrame) -> list[go.Figure]:
    if "position" in table and "head" in table:
        return heatmaps(table.assign(head=head_names(table)), "token", "head", "recovered")
    across = next(name for name in ("token", "head", "part") if name in table)
    return heatmaps(table, across, "layer", "recovered")


def induction_findings(table: pd.DataFrame) -> Iterator[str]:
    if table.empty:
        yield "No induction head was found."
        return
    for name, row in zip(head_names(table), table.itertuples(), strict=True):
        yield (
            f"{name} is an induction head (prefix matching {number(row.score)}), fed by "
            f"{row.fed_by or 'no previous-token head'}."
        )
    yield (
        f"Mean-ablating all of these takes the error from {number(row.error)} "
        f"to {number(row.error_without_all)}."
    )


def circuit_findings(table: pd.DataFrame) -> Iterator[str]:
    names, row = head_names(table[table["in_circuit"]]), table.iloc[0]
    percent = interval_text(100 * row["low"], 100 * row["high"])
    yield (
        f"{len(names)} of {len(table)} heads ({', '.join(names)}) keep {row['kept']:.1%} of the "
        f"gain over predicting 0 on fresh prompts (in percent, {percent}). Their "
        f"error is {number(row['error'])}, and that of all heads {number(row['intact'])}."
    )


def linear_probes(table: pd.DataFrame) -> list[go.Figure]:
    control = table.assign(r2=table["shuffled"], low=np.nan, fitted_to="shuffled targets")
    both = pd.concat([table.assign(fitted_to="true targets"), control]).rename(columns={"r2": "R²"})
    return curves(both, "blocks", "R²", "fitted_to", "target")


def rankings(table: pd.DataFrame) -> list[go.Figure]:
    return dots(table[table["rank"] <= 8], "candidate", "gap", facet="test", log=True)


def response(table: pd.DataFrame) -> list[go.Figure]:
    sign = np.sign(table["label"])
    turned = table[["prediction", "low", "high"]].mul(sign, axis=0)
    turned[["low", "high"]] = np.sort(turned[["low", "high"]], axis=1)
    sizes = table.assign(**turned, label=table["label"].abs()).rename(
        columns={"label": "size of the label"}
    )
    x, unbounded = (
        "size of the label",
        turned["prediction"].max() > sizes["size of the label"].max() / 10,
    )
    figures = curves(sizes, x, "prediction", facet="side", log_x=True, log_y=unbounded)
    shades = {"accurate": COLOURS[2], "flat": COLOURS[4], "chaotic": COLOURS[1]}
    for figure, (_, side) in zip(figures, sizes.groupby("side", sort=False), strict=True):
        for index, (regime, rows) in enumerate(side[side["regime"].isin(shades)].groupby("regime")):
            marker = {"color": shades[regime], "symbol": index, "size": 7}
            figure.add_scatter(
                x=rows[x], y=rows["prediction"], mode="markers", marker=marker, name=regime
            )
        ideal = side[x][side[x] <= 1.2 * side["high"].max()]
        figure.add_scatter(
            x=ideal, y=ideal, name="exact", mode="lines", line={"color": "#777777", "dash": "dot"}
        )
    return figures


def boundary_findings(table: pd.DataFrame) -> Iterator[str]:
    for row in table.to_dict("records"):
        if np.isnan(row["B"]):
            yield f"On the {row['side']} side, {row['verdict']}."
            continue
        plateau = (
            f"α is {number(row['alpha'])}"
            if np.isfinite(row["alpha"])
            else "the plateau does not end"
        )
        sentence = (
            f"On the {row['side']} side, B is {number(row['B'])} ({number(row['B_low'])} to "
            f"{number(row['B_high'])}) and {plateau}."
        )
        if "largest_trained" in row:
            sentence += (
                " Labels in (the end of) training reached "
                f"{number(row['largest_trained'])}, and the final "
                f"LayerNorm allows {number(row['layer_norm_bound'])}."
            )
        yield sentence


def saturation_findings(table: pd.DataFrame) -> Iterator[str]:
    for frozen, rows in table.groupby("frozen", sort=False):
        bounds, reach = (
            " and ".join(number(v) or "none" for v in rows[name]) for name in ("B", "accurate_to")
        )
        yield (
            f"With {frozen} frozen, B on the two sides is {bounds}, and accuracy lasts to {reach}."
        )


def _interval(row: pd.Series, name: str, prefix: str = "") -> str:
    return f"{number(row[name])} ({interval_text(row[prefix + 'low'], row[prefix + 'high'])})"


def nearest_findings(table: pd.DataFrame) -> Iterator[str]:
    for _, row in table.iterrows():
        verdict = "is" if row["excess_low"] > 0 else "is not"
        yield (
            f"On “{row['test']}”, given the labels' size, error and distance to the training "
            f"sequences correlate by {_interval(row, 'correlation')}. That {verdict} clearly more "
            f"than for sequences that training never used ({number(row['unseen_bank'])})."
        )


def hole_findings(table: pd.DataFrame) -> Iterator[str]:
    row = table[table["radius"] == 0.5].iloc[0]
    yield (
        f"Halfway from the hole's centre, the pull towards its edge is {_interval(row, 'pull')}, "
        "where 1 is all the way."
    )
    if np.isfinite(row["excess"]):
        yield (
            f"Beyond the pull where there is no hole, it is {_interval(row, 'excess', 'excess_')}."
        )


def context_findings(table: pd.DataFrame) -> Iterator[str]:
    change = table.drop_duplicates("context").set_index("context")["change"].map(number)
    yield (
        f"Relative to y², shuffling the context moves the prediction by {change['shuffled']}, and "
        f"keeping only its last 3 points by {change['only the last 3']}."
    )
    yield (
        f"Nudging the first 3 labels moves it by {change['first 3 labels nudged']}, and the "
        f"last 3 by {change['last 3 labels nudged']}."
    )


def step_findings(table: pd.DataFrame) -> Iterator[str]:
    for method, rows in table.groupby("method", sort=False):
        counts = [
            "none"
            if row.gap > FAR
            else f"{row.steps} ({row.tied_from} to {row.tied_to}{' or more' * row.at_limit})"
            for row in rows.itertuples()
        ]
        yield f"Steps of {method} that each block's read-out matches: {', '.join(counts)}."


def steps(table: pd.DataFrame) -> list[go.Figure]:
    matched = table.assign(low=table["tied_from"], high=table["tied_to"])[table["gap"] <= FAR]
    return curves(matched, "blocks", "steps", facet="method")


def preference_findings(table: pd.DataFrame) -> Iterator[str]:
    for row in preference_summary(table).itertuples():
        yield (
            f"On {row.test}, with a long context, the model is closest to {row.closest}. "
            f"The lowest error is {row.lowest_error}'s."
        )
