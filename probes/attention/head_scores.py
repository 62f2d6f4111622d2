"""Probes that give one score to each head: how they are registered, drawn and put into words."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import pandas as pd
import plotly.graph_objects as go

from mechicl.probes.causal.controls import clear_bar
from mechicl.probes.registry import Findings, M, Need, Probe, register
from mechicl.probes.tables import head_names, largest_first
from mechicl.probes.wording import Wording, too_few, with_interval, with_values
from mechicl.report import heatmaps
from mechicl.table_text import cell_text as number

# Over training, a share of attention that rises by this much is worth a name.
_LEAST_RISE = 0.1
# Above this, even attention scores nearly as high as any head can.
_HIGHEST_CHANCE = 0.8


@dataclass(frozen=True)
class HeadGrid:
    """Draws layers by heads. `reach` gives the score that earns the darkest colour."""

    heading: str
    reach: Callable[[pd.DataFrame], float]

    def __call__(self, table: pd.DataFrame) -> list[go.Figure]:
        limits, headings = (0, self.reach(table)), {"score": self.heading}
        (grid,) = heatmaps(table, "head", "layer", "score", limits=limits, headings=headings)
        if "chance" in table:
            grid.update_layout(title=f"Chance is {number(table['chance'].iloc[0])}")
        return [grid]


def head_score(
    question: str,
    heading: str,
    reading: str,
    findings: Findings,
    reach: Callable[[pd.DataFrame], float] = lambda _: 1.0,
    **parts: Any,
) -> Callable[[M], M]:
    """Registers a probe whose table has a `score` for each `layer` and `head`."""
    columns = {"layer": "layer", "head": "head", "score": heading, "chance": "chance"}
    wording = Wording(question, f"Each cell is one head. {reading}", columns)
    draw, readable = HeadGrid(heading, reach), largest_first("score")
    return register(draw=draw, findings=findings, wording=wording, readable=readable, **parts)


def attention_share(
    question: str, heading: str, target: str, needs: Sequence[Need], remark: str = ""
) -> Callable[[M], M]:
    """`head_score`, for the share of a head's attention that goes to `target`."""
    reading = f"Its score is the share of its attention that goes to {target}, from 0 to 1."
    findings = partial(_share_findings, target)
    return head_score(
        question,
        heading,
        f"{reading} {remark}".strip(),
        findings,
        needs=needs,
        least_rise=_LEAST_RISE,
    )


def scores_heads(probe: Probe) -> bool:
    """Whether the probe gives one score to each head."""
    return isinstance(probe.draw, HeadGrid)


def by_score(table: pd.DataFrame) -> pd.DataFrame:
    """The highest first, with each head's `name`."""
    return table.assign(name=head_names(table)).sort_values("score", ascending=False)


def scored(heads: pd.DataFrame) -> str:
    """Rows of `by_score` in words."""
    return with_values(heads["name"], heads["score"])


def _share_findings(target: str, table: pd.DataFrame) -> Iterator[str]:
    heads, chance = by_score(table), table["chance"].iloc[0]
    bar, best = clear_bar(chance), heads.iloc[0]
    clear = heads[heads["low"] >= bar]
    unsettled = heads[(heads["low"] < bar) & (heads["high"] >= bar)]
    highest = f"The highest score is {best['name']}'s, {with_interval(best, 'score')}"
    if chance > _HIGHEST_CHANCE:
        yield (
            f"These prompts cannot tell which heads attend to {target}: even attention would "
            f"already score {number(chance)}. {highest}."
        )
        return
    if len(clear):
        verb = "attends" if len(clear) == 1 else "attend"
        yield f"{scored(clear)} clearly {verb} to {target}. Chance is {number(chance)}."
    elif unsettled.empty:
        yield f"No head clearly attends to {target}. {highest}, and chance is {number(chance)}."
    if len(unsettled):
        yield too_few(
            f"a clear share of attention, {number(bar)} where chance is {number(chance)}, goes to "
            f"{target} from {scored(unsettled)}"
        )
