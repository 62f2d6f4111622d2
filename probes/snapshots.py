"""A probe at each of a run's snapshots, beside its loss."""

from typing import Any

import pandas as pd

from mechicl.errors import NotApplicable
from mechicl.evaluation.columns import main_measure
from mechicl.model import Transformer
from mechicl.model.edits import copy_hooks
from mechicl.probes.attention.patterns import head_names
from mechicl.probes.catalog import Probe
from mechicl.probes.untrained import run_marked
from mechicl.progress import Progress
from mechicl.report import Section, curves
from mechicl.store import Run, open_run


def on_snapshots(chosen: Probe, model: Any, options: dict[str, Any]) -> pd.DataFrame:
    """The model's hooks act on every snapshot."""
    origin = model.origin if isinstance(model, Transformer) else None
    if origin is None:
        raise NotApplicable("Only a run has snapshots.")
    if origin.edited:
        raise NotApplicable(
            f"The weights or parts of {origin.name} were edited after loading, and its snapshots "
            "lack that edit. Make it with a hook, which carries over to them."
        )
    run, tables = open_run(origin.folder), []
    steps = [step for step in run.snapshots if step <= origin.step]
    with Progress("Probing snapshots", len(steps)) as progress:
        for step in progress.over(steps):
            snapshot = run.model(step).to(model.embed.W_E)
            copy_hooks(model, snapshot)
            try:
                tables.append(run_marked(chosen, snapshot, options).assign(step=step))
            except NotApplicable:
                # An early snapshot may have nothing to measure yet.
                if step == steps[-1]:
                    raise
    table = pd.concat([table for table in tables if len(table)] or tables, ignore_index=True)
    if "untrained" in table:
        table["untrained"] = table.pop("untrained").fillna("")
    table.attrs["last_step"] = steps[-1]
    return table


def last_snapshot(table: pd.DataFrame) -> pd.DataFrame:
    return (
        table[table["step"] == table.attrs["last_step"]].drop(columns="step")
        if "step" in table
        else table
    )


def over_training(table: pd.DataFrame, run: Run) -> Section:
    columns = list(table.columns)
    measure = main_measure(table) or (list(table.select_dtypes("float")) or columns)[0]
    # The labels before the measure name its series.
    labels = [*columns[: columns.index(measure)], *table.columns.intersection(["test"])]
    keys = list(
        table[list(dict.fromkeys(labels))]
        .select_dtypes(exclude="float")
        .drop(columns="k", errors="ignore")
    )
    named = (
        head_names(table)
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
    if "untrained" in table and (steps := table.loc[table["untrained"] != "", "step"]).any():
        caption += (
            f" Up to step {steps.max():,}, the prompts reach positions or dimensions that the "
            "snapshot had not trained on."
        )
    return Section("Over training", caption, figures)
