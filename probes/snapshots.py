"""A probe at each of a run's snapshots, beside its loss."""

from itertools import pairwise
from typing import Any

import pandas as pd

from mechicl.errors import NotApplicable
from mechicl.model import Transformer
from mechicl.probes import views
from mechicl.probes.catalog import Probe
from mechicl.progress import Progress
from mechicl.report import Section, curves
from mechicl.store import Run, open_run


def on_snapshots(chosen: Probe, model: Any, options: dict[str, Any]) -> pd.DataFrame:
    if not (isinstance(model, Transformer) and model.origin):
        raise NotApplicable("Only a run has snapshots.")
    run, tables = open_run(model.origin.folder), []
    steps = [step for step in run.snapshots if step <= model.origin.step]
    with Progress("Probing snapshots", len(steps)) as progress:
        for step in progress.over(steps):
            try:
                tables.append(chosen.run(run.model(step, model.device), options).assign(step=step))
            except NotApplicable:
                # An early snapshot may have nothing to measure yet.
                if step == steps[-1]:
                    raise
    table = pd.concat([table for table in tables if len(table)] or tables, ignore_index=True)
    table.attrs["last_step"] = steps[-1]
    return table


def last_snapshot(table: pd.DataFrame) -> pd.DataFrame:
    return (
        table[table["step"] == table.attrs["last_step"]].drop(columns="step")
        if "step" in table
        else table
    )


def over_training(table: pd.DataFrame, run: Run) -> Section:
    # The measure is the column that has an interval, and the labels before it name its series.
    columns = list(table.columns)
    bounded = [name for name, after in pairwise(columns) if after.endswith("low")]
    measure = (bounded or list(table.select_dtypes("float")) or columns)[0]
    labels = [*columns[: columns.index(measure)], *table.columns.intersection(["test"])]
    keys = list(
        table[list(dict.fromkeys(labels))]
        .select_dtypes(exclude="float")
        .drop(columns="k", errors="ignore")
    )
    named = (
        views.head_names(table)
        if keys == ["layer", "head"]
        else [" ".join(map(str, row)) for row in table[keys].to_numpy()]
    )
    series = table.assign(series=named).groupby(["series", "step"], as_index=False)[measure].mean()
    leading = series.groupby("series")[measure].last().astype(float).abs().nlargest(8).index
    shown = series[series["series"].isin(leading) & (series["step"] > 0)]
    figures = curves(shown, "step", measure, "series", log_x=True) if len(shown) else []
    if len(run.metrics):
        figures += curves(run.metrics, "step", "loss", log_x=True, log_y=True)
    caption = (
        f"The {measure} at each snapshot, for the 8 series that end "
        "largest, beside the training loss."
    )
    return Section("Over training", caption, figures)
