"""How few heads can do the task?"""

from collections.abc import Iterator
from math import exp

import pandas as pd
import plotly.graph_objects as go
import torch

from mechicl.errors import NotApplicable, UserError
from mechicl.evaluation import Test
from mechicl.evaluation.estimates import Estimate
from mechicl.hooks import PROMPTS, Ablator, Intervention, Mode, Site, require_heads
from mechicl.model import Model
from mechicl.probes.causal.effects import Effects, has_learnt, measure_effects
from mechicl.probes.registry import register
from mechicl.probes.tables import head_names
from mechicl.probes.wording import Wording, as_percent, short_of
from mechicl.report import heatmaps
from mechicl.table_text import cell_text as number
from mechicl.tasks import CrossEntropy, Objective, Task


def _share_kept(model: Model, objective: Objective, effects: Effects) -> Estimate:
    """The share of the gain in squared error, or in the probability of the right answer.

    A share of cross-entropy would say little. Among 8,192 symbols, 90% of that gain is kept by
    heads that give the answer a probability of 0.4, where the model gives it 1.
    """
    errors = [each.draws for each in (effects.zero, effects.intact, effects.ablated)]
    if not has_learnt(intact=float(errors[1][0]), trivial=float(errors[0][0])):
        trivial_name = objective.trivial_name
        raise NotApplicable(f"{model.name} does no better than {trivial_name}: it has no circuit.")
    is_probability = isinstance(objective, CrossEntropy)
    trivial, intact, ablated = ((-each).exp() if is_probability else -each for each in errors)
    return Estimate((ablated - trivial[:, None]) / (intact - trivial)[:, None])


def _findings(table: pd.DataFrame) -> Iterator[str]:
    names, row, asked = head_names(table[table["in_circuit"]]), table.iloc[0], table.attrs
    yield (
        f"{len(names)} of {len(table)} heads ({', '.join(names) or 'none'}) keep "
        f"{as_percent(row, 'kept')} of the gain over {asked['trivial_name']} on fresh prompts. "
        f"Their error is {number(row['error'])}, and that of all heads {number(row['intact'])}."
    )
    if asked["in_probability"]:
        yield (
            "The gain is in the right answer's probability, as a geometric mean. That is "
            f"{number(exp(-row['error']))} with these heads, and {number(exp(-row['intact']))} "
            "with all."
        )
    yield from short_of(row["kept"], asked["keep"])
    yield (
        "Only heads are removed: any MLPs stay on, and may be part of the mechanism. The probe "
        "circuit finds the edges between heads and MLPs."
    )


_WORDING = Wording(
    "How few heads can do the task?",
    "Heads are ablated one after another for as long as the rest keep enough of the model's gain "
    "over the trivial predictor. The dark cells are those that remain. The search is greedy, so a "
    "smaller set may exist.",
    {"layer": "layer", "head": "head", "in_circuit": "remains", "kept": "share of the gain kept"},
)


def _draw(table: pd.DataFrame) -> list[go.Figure]:
    heading = "remains (1) or ablated (0)"
    named = table.assign(**{heading: table["in_circuit"].astype(float)})
    return heatmaps(named, "head", "layer", heading, limits=(0, 1))


@register(
    draw=_draw,
    findings=_findings,
    needs=[require_heads],
    value="kept",
    labels=(),
    wording=_WORDING,
)
def minimal_circuit(
    model: Model,
    *,
    keep: float = 0.9,
    mode: Mode = "mean",
    prompts: int = PROMPTS,
    seed: int = 0,
    task: Task | None = None,
) -> pd.DataFrame:
    """Find a few heads that can do the task with all the others ablated.

    Returns a row for each head, which is `in_circuit` or not. The search aims to `keep` a share of
    the model's gain over the trivial predictor, in squared error or else in the right answer's
    probability. `kept` is that share on fresh prompts. Read `error` beside `intact` too. MLPs stay
    on, and the search is greedy, so a smaller set may exist.
    """
    if not 0 < keep <= 1:
        raise UserError(f"keep must be above 0 and at most 1, got {keep}.")
    ablator, test = Ablator(model, seed=seed), Test("", task or model.task)
    every, objective = model.sites("head"), test.task.objective

    def without(removals: list[list[Site]], on_seed: int) -> Effects:
        return measure_effects(
            ablator, [Intervention(tuple(s), mode) for s in removals], test, prompts, on_seed
        )

    def searched(removals: list[list[Site]]) -> torch.Tensor:
        return _share_kept(model, objective, without(removals, seed + 1)).draws[0]

    removed: list[Site] = []
    while remaining := [site for site in every if site not in removed]:
        alone = searched([[*removed, site] for site in remaining])
        before = len(removed)
        for index in alone.argsort(descending=True).tolist():
            trial = [*removed, remaining[index]]
            if alone[index] >= keep and searched([trial])[0] >= keep:
                removed = trial
        if len(removed) == before:
            break
    rows = [(site.layer, site.head, site not in removed) for site in every]
    table = pd.DataFrame(rows, columns=["layer", "head", "in_circuit"])
    effects = without([removed], seed)
    errors = effects.table().iloc[0][["error", "intact", "zero_error"]]
    table = table.assign(**_share_kept(model, objective, effects)[0].columns("kept"), **errors)
    table.attrs |= {"trivial_name": objective.trivial_name, "keep": keep}
    table.attrs["in_probability"] = isinstance(objective, CrossEntropy)
    return table
