"""A table of patches as figures and sentences."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from mechicl.probes.tables import widen_dots
from mechicl.probes.wording import listed, too_few, with_interval, with_values
from mechicl.report import dots, heatmaps
from mechicl.table_text import cell_text as number

READING = (
    "The share recovered is how far the last prediction then moves back to the clean one: 0 for "
    "not at all, and 1 for all the way. The first figure has the largest shares, with 95% "
    "intervals. Colours run to 1, so a pale cell is a small share."
)
# A share that prints as 0.01, and one that is worth a finding.
NOTICEABLE, _MATERIAL = 0.005, 0.1
_MOST_DRAWN, _FEWEST_DRAWN = 10, 3


def _by_size(table: pd.DataFrame, names: pd.Series) -> pd.DataFrame:
    named = table.assign(patch=names).dropna(subset="recovered")
    return named.sort_values("recovered", key=abs, ascending=False, kind="stable")


def strongest_patches(table: pd.DataFrame, names: pd.Series) -> list[go.Figure]:
    """A dot for each of the largest shares, on an axis that shows the whole way from 0 to 1."""
    ranked = _by_size(table, names)
    count = max(_FEWEST_DRAWN, (ranked["recovered"].abs() >= NOTICEABLE).sum())
    top = ranked.head(min(count, _MOST_DRAWN))
    if top.empty:
        return []
    (figure,) = dots(top, "patch", "recovered")
    ends = [min(0, top["recovered"].min()) - 0.05, max(1, top["recovered"].max()) + 0.05]
    return [widen_dots(figure, *ends).update_layout(title="The largest shares")]


def restored_grid(table: pd.DataFrame, x: str, y: str, facet: str | None = None) -> list[go.Figure]:
    if table["recovered"].isna().all():
        return []
    return heatmaps(table, x, y, "recovered", facet, limits=(0, 1))


def patch_findings(table: pd.DataFrame, names: pd.Series, what: str) -> Iterator[str]:
    """`names` has each row in words, and `what` is the word for one row."""
    ranked = _by_size(table, names)
    if ranked.empty:
        yield "This test cannot tell: clean and corrupted prompts give the same last prediction."
        return
    against = f"Against {table.attrs['against']}"
    large = ranked[ranked["recovered"].abs() >= _MATERIAL]
    # A rare prompt can open the mean's interval, though all the others agree.
    is_open = ~np.isfinite(large["high"] - large["low"])
    by_median = is_open & (large["median_low"] >= _MATERIAL) & (large["recovered"] > 0)
    restoring, opposing = large[(large["low"] > 0) | by_median], large[large["high"] < 0]
    if len(restoring):
        shares = with_values(restoring["patch"], restoring["recovered"])
        yield f"{against}, the clean prediction is restored most by {shares}."
        if len(typical := large[by_median & (large["low"] <= 0)]):
            medians = (
                f"{with_interval(row, 'median', 'median_')} for {row['patch']}"
                for _, row in typical.iterrows()
            )
            yield f"Where a mean's interval is open, that rests on the median: {listed(medians)}."
    elif not (large["recovered"] > 0).any():
        best = ranked.loc[ranked["recovered"].idxmax()]
        yield (
            f"{against}, no single {what} is shown to restore {_MATERIAL:.0%} of the clean "
            f"prediction. The most is {number(best['recovered'])}, by {best['patch']}."
        )
    if len(opposing):
        shares = with_values(opposing["patch"], opposing["recovered"])
        yield f"The prediction is moved further from the clean one by {shares}."
    if len(unsettled := large.drop(index=[*restoring.index, *opposing.index])):
        shares = with_values(unsettled["patch"], unsettled["recovered"])
        yield too_few(f"the prediction is moved by {shares}")
    if "label_scale" in table:
        yield (
            f"The label scale alone restores {number(table['label_scale'].iloc[0])} of the whole "
            "difference. It is held at its clean value, so these are shares of the rest."
        )
