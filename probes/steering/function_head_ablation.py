"""Does few-shot learning rest on function heads or induction heads? After Yin and Steinhardt."""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

import pandas as pd
import plotly.graph_objects as go
import torch

from mechicl.errors import NotApplicable
from mechicl.evaluation.estimates import RunningMean
from mechicl.hooks import Site, measurement
from mechicl.language import LanguageModel
from mechicl.model import Model
from mechicl.probes.causal.controls import with_clear_pattern, with_controls
from mechicl.probes.registry import register
from mechicl.probes.steering.donors import setting
from mechicl.probes.steering.function_heads import (
    NEEDS,
    head_effects,
    prefix_scores,
    top_count,
    top_heads,
)
from mechicl.probes.steering.transplant import differences, measure_in
from mechicl.probes.steering.trials import Trials, make_trials
from mechicl.probes.wording import Wording
from mechicl.report import dots
from mechicl.table_text import cell_text as number
from mechicl.tasks import Task


def _findings(table: pd.DataFrame) -> Iterator[str]:
    measure = measure_in(table)
    for _, row in table.iterrows():
        verdict = "these prompts do not settle which matter more"
        if row["excess_low"] > 0 or row["excess_high"] < 0:
            does_worse = (row["excess"] > 0) == (measure == "error")
            verdict = f"the {row['without'] if does_worse else 'random heads'} matter more"
        yield (
            f"Without the {row['without']} ({row['heads']}) at the last token, the few-shot "
            f"{measure} goes from {number(row['intact'])} to {number(row[measure])}. Without "
            f"random heads of the same layers it is {number(row['random'])}, and {verdict}."
        )


def _draw(table: pd.DataFrame) -> list[go.Figure]:
    change = f"change in the few-shot {measure_in(table)}"
    named = table.assign(without="without the " + table["without"])
    return dots(named, "without", "change", headings={"change": change})


_WORDING = Wording(
    "Does few-shot learning rest on function heads or on induction heads?",
    "At the last token, the outputs of a group of heads are replaced by their means on another "
    "task. A dot is the change from the intact model, and its bar is a 95% interval. The control "
    "does the same to as many random heads of the same layers.",
    {
        "without": "ablated",
        "heads": "heads",
        "intact": "intact",
        "accuracy": "accuracy without them",
        "error": "error without them",
        "random": "without random heads",
        "change": "change from intact",
        "excess": "difference from random heads",
    },
)


@register(draw=_draw, findings=_findings, needs=NEEDS, wording=_WORDING)
@measurement
def function_head_ablation(
    model: Model | LanguageModel,
    *,
    heads: int | None = None,
    words: str | Path | None = None,
    other: str | Path | None = None,
    examples: int | None = None,
    selection: int | None = None,
    prompts: int | None = None,
    seed: int = 0,
    task: Task | None = None,
) -> pd.DataFrame:
    """Test whether few-shot learning rests on function heads or on induction heads.

    Returns a row for each group, whose outputs at the last token are replaced by their means on
    another task. `change` is from the intact model. Read `excess`, which is from as many random
    heads of the same layers. The options are those of `function_vector`.
    """
    count = top_count(model, heads)
    trials = make_trials(model, words, other, examples, selection, prompts, seed, task)
    sites = model.sites("head")
    per_layer = min(Counter(site.layer for site in sites).values())
    if per_layer < 2:
        raise NotApplicable(f"The control needs two heads in a layer, and {model.name} has one.")
    ranked: dict[str, Sequence[Site]] = {
        "function heads": top_heads(head_effects(model, trials), count)
    }
    matching = prefix_scores(model, seed, task)
    if matching is not None and (clear := with_clear_pattern(matching)):
        ranked["induction heads"] = clear[:count]

    groups = [with_controls(group, per_layer, seed) for group in ranked.values()]
    table = _ablated(trials, [[group, *controls] for group, controls in groups])
    table.insert(0, "without", list(ranked))
    table["heads"] = [" ".join(map(str, group)) for group, _ in groups]
    table.attrs.update(trials.options, heads=count)
    return table


def _ablated(trials: Trials, groups: list[list[tuple[Site, ...]]]) -> pd.DataFrame:
    """A row for each group, which is a set of heads and then its random controls."""
    sets = [each for group in groups for each in group]
    means = {name: RunningMean() for name in (trials.measure, "intact", "random")}
    changes = {name: RunningMean() for name in ("change", "excess")}
    for trial in trials.for_scoring():
        stand_ins = trial.other.means([site for each in sets for site in each])
        variants = [{site: setting(stand_ins[site]) for site in each} for each in sets]
        found = trial.few_shot.scores([{}, *variants]).measure
        intact, by_group = found[:, :1], found[:, 1:].unflatten(1, (len(groups), -1))
        own, random = by_group[..., 0], by_group[..., 1:].mean(-1)
        values = torch.broadcast_tensors(own, intact, random, own - intact, own - random)
        for mean, value in zip((means | changes).values(), values, strict=True):
            mean.add(value)
    columns = {name: mean.result().draws[0].numpy() for name, mean in means.items()}
    for (name, mean), prefix in zip(changes.items(), ("", "excess_"), strict=True):
        columns |= mean.result().columns(name, prefix, differences(trials.within))
    return pd.DataFrame(columns)
