"""A probe at each of a run's snapshots, beside its loss."""

from collections.abc import Callable
from typing import Any

import pandas as pd
import plotly.graph_objects as go

from mechicl.errors import NotApplicable, UserError
from mechicl.model import Model
from mechicl.probes.registry import Probe
from mechicl.probes.tables import measure_of, row_names
from mechicl.progress import Progress
from mechicl.report import Section, curves
from mechicl.store import Run, open_run

_SERIES = 8


def on_snapshots(measure: Callable[[Model], pd.DataFrame], model: Any) -> pd.DataFrame:
    """The model's hooks and interventions act on every snapshot."""
    origin = model.origin if isinstance(model, Model) else None
    if origin is None:
        raise NotApplicable("Only a run has snapshots.")
    run, tables = open_run(origin.folder), []
    steps = [step for step in run.snapshots if step <= origin.step]
    with Progress("Probing snapshots", len(steps)) as progress:
        for step in progress.over(steps):
            snapshot = model.same_changes_on(run.model(step))
            try:
                table = measure(snapshot)
            except NotApplicable:
                # An early snapshot may have nothing to measure yet.
                if step == steps[-1]:
                    raise
                continue
            if "step" in table:
                raise UserError("The probe has a column named step. Give it another name.")
            tables.append(table.assign(step=step))
    table = pd.concat([table for table in tables if len(table)] or tables, ignore_index=True)
    if "untrained" in table:
        table["untrained"] = table.pop("untrained").fillna("")
    table.attrs["last_step"] = steps[-1]
    return table


def last_snapshot(table: pd.DataFrame) -> pd.DataFrame:
    return table[table["step"] == table.attrs["last_step"]].drop(columns="step")


def over_training(probe: Probe, table: pd.DataFrame, run: Run) -> Section:
    measure = probe.value or measure_of(table.drop(columns="step"))
    figures, caption = [], "The training loss."
    if measure:
        figures = _leading_series(table, measure)
        caption = (
            f"The {measure} at each snapshot, for the {_SERIES} series that end largest, beside "
            "the training loss."
        )
    if len(run.metrics):
        figures += curves(run.metrics, "step", "loss", log_x=True, log_y=True)
    if "untrained" in table and (steps := table.loc[table["untrained"] != "", "step"]).any():
        caption += (
            f" Up to step {steps.max():,}, the prompts reach positions or dimensions that the "
            "snapshot had not trained on."
        )
    return Section("Over training", caption, figures)


def _leading_series(table: pd.DataFrame, measure: str) -> list[go.Figure]:
    """The words and counts before the measure name a series. It is the mean of all that remains."""
    columns = list(table.columns)
    before = table[columns[: columns.index(measure)]].select_dtypes(exclude="float")
    labels = [name for name in columns if name == "test" or (name in before and name != "k")]
    named = table.assign(series=row_names(table, labels))
    series = named.groupby(["series", "step"], as_index=False)[measure].mean()
    ends = series.groupby("series")[measure].last().astype(float).abs()
    shown = series[series["series"].isin(ends.nlargest(_SERIES).index) & (series["step"] > 0)]
    return curves(shown, "step", measure, "series", log_x=True) if len(shown) else []
