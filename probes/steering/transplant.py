"""Putting a vector into zero-shot prompts at each layer, and saying what it did."""

from collections.abc import Callable, Iterator, Mapping
from typing import TypeAlias

import pandas as pd
import plotly.graph_objects as go
import torch

from mechicl.evaluation.estimates import RunningMean
from mechicl.evaluation.intervals import Range
from mechicl.hooks import Edit, Site
from mechicl.probes.steering.donors import Donors
from mechicl.probes.steering.questions import Variant
from mechicl.probes.steering.trials import Trials
from mechicl.probes.wording import Wording, with_interval
from mechicl.report import curves
from mechicl.table_text import cell_text as number

# The edit that transplants some donors' vector, at each layer's stream.
Transplants: TypeAlias = Callable[[Donors], Mapping[Site, Edit]]
_BESIDE = {"zero_shot": "zero-shot", "few_shot": "few-shot", "other_task": "another task's vector"}


def differences(within: Range) -> Range:
    low, high = within
    return low - high, high - low


def by_layer(trials: Trials, streams: list[Site], transplants: Transplants) -> pd.DataFrame:
    def variants(donors: Donors) -> list[Variant]:
        edits = transplants(donors)
        return [{site: edits[site]} for site in streams]

    merit = RunningMean()
    for trial in trials.for_choosing():
        merit.add(trial.zero_shot.scores(variants(trial.own)).merit)
    best = int(merit.result().draws[0].argmax())

    means = {name: RunningMean() for name in (trials.measure, *_BESIDE, "lift", "margin")}
    for trial in trials.for_scoring():
        asked = trial.zero_shot.scores([{}, *variants(trial.own), *variants(trial.other)])
        zero_shot, own, other = asked.measure.split([1, len(streams), len(streams)], dim=1)
        few_shot = trial.few_shot.scores([{}]).measure
        better = -1 if trials.measure == "error" else 1
        gains = better * (own - zero_shot), better * (own - other)
        values = torch.broadcast_tensors(own, zero_shot, few_shot, other, *gains)
        for mean, value in zip(means.values(), values, strict=True):
            mean.add(value)

    table = pd.DataFrame({"layer": [site.layer for site in streams]})
    for name, mean in means.items():
        prefix = "" if name == trials.measure else f"{name}_"
        within = differences(trials.within) if name in ("lift", "margin") else trials.within
        table = table.assign(**mean.result().columns(name, prefix, within))
    table["chosen"] = table.index == best
    table.attrs.update(trials.options)
    return table


def measure_in(table: pd.DataFrame) -> str:
    return "accuracy" if "accuracy" in table else "error"


def wording(question: str, vector: str) -> Wording:
    """`vector` says what the vector is."""
    reading = (
        f"{vector} It is put into zero-shot prompts, after one layer at a time. If it holds the "
        "task, its line comes close to the few-shot one, and another task's vector does not. Bands "
        "are 95% intervals."
    )
    scores = {name: f"{name} with the vector" for name in ("accuracy", "error")}
    return Wording(question, reading, {"layer": "layer"} | scores | _BESIDE | {"chosen": "chosen"})


def draw(table: pd.DataFrame) -> list[go.Figure]:
    measure = measure_in(table)
    lines = [table[["layer", measure, "low", "high"]].assign(line="the vector")]
    for name, words in _BESIDE.items():
        own = {name: measure, f"{name}_low": "low", f"{name}_high": "high"}
        lines.append(table[["layer", *own]].rename(columns=own).assign(line=words))
    (figure,) = curves(pd.concat(lines), "layer", measure, "line")
    return [figure.update_xaxes(dtick=1 + len(table) // 16)]


def _share(row: pd.Series, measure: str) -> str:
    """A clear gain may still be a tiny one."""
    gain, gap = row[measure] - row["zero_shot"], row["few_shot"] - row["zero_shot"]
    return f" It gains {gain / gap:.0%} of what the examples do." if gain * gap > 0 else ""


def findings(table: pd.DataFrame) -> Iterator[str]:
    measure, row = measure_in(table), table[table["chosen"]].iloc[0]
    yield (
        f"With the vector at L{row['layer']}.resid, which was chosen on separate prompts, the "
        f"{measure} is {with_interval(row, measure)}. "
        f"It is {number(row['zero_shot'])} zero-shot, {number(row['few_shot'])} few-shot, and "
        f"{number(row['other_task'])} with another task's vector."
    )
    if row["lift_low"] > 0 and row["margin_low"] > 0:
        yield f"The vector beats both zero-shot and another task's vector.{_share(row, measure)}"
    elif row["lift_low"] > 0:
        yield "The vector beats zero-shot, but is not shown to beat another task's vector."
    elif (row["few_shot"] - row["zero_shot"]) * (-1 if measure == "error" else 1) <= 0:
        yield "This test cannot tell: the examples do not help, so there is no task to carry."
    elif row["lift_high"] < 0:
        yield "The vector does worse than zero-shot."
    else:
        yield "These prompts do not show that the vector beats zero-shot."
