"""Does the model have induction heads, and which heads feed them?"""

from collections.abc import Callable, Iterator
from functools import cache

import pandas as pd

from mechicl.evaluation import Test
from mechicl.hooks import PROMPTS, Ablator, Intervention, Site, ablate
from mechicl.model import Transformer
from mechicl.probes.attention.copying import copying
from mechicl.probes.attention.head_scores import by_score
from mechicl.probes.attention.prefix_matching import prefix_matching
from mechicl.probes.attention.previous_token import previous_token
from mechicl.probes.attention.scoring import require_patterns
from mechicl.probes.causal.controls import clear_bar, with_clear_pattern
from mechicl.probes.causal.effects import measure_effects
from mechicl.probes.registry import register
from mechicl.probes.tables import head_names
from mechicl.probes.wording import Wording, listed
from mechicl.table_text import cell_text as number
from mechicl.tasks import Task

# A head is fed by those without which it loses this share of its prefix matching above chance.
_LEAST_LOSS = 0.1


def induction_findings(table: pd.DataFrame) -> Iterator[str]:
    if unsettled := table.attrs.get("unsettled"):
        yield (
            "The prompts are too few to tell whether these heads, which match prefixes, also "
            f"copy and are needed: {unsettled}. Use more prompts."
        )
    if table.empty:
        yield f"No induction head was found. {table.attrs.get('why_none', '')}".strip()
        return
    for name, row in zip(head_names(table), table.itertuples(), strict=True):
        fed = f"fed by {listed(row.fed_by.split())}"
        if not row.fed_by:
            fed = "and no previous-token head is shown to feed it"
            if table.attrs.get("is_paired"):
                fed = "with no previous-token head, which paired tokens make needless"
        yield (
            f"{name} is an induction head (prefix matching {number(row.score)}, where chance is "
            f"{number(row.chance)}), {fed}."
        )
    yield (
        f"Ablating {'it' if len(table) == 1 else 'them all'} takes the error from "
        f"{number(row.error)} to {number(row.error_without_all)}."
    )


def _why_none(matching: pd.DataFrame, copiers: list[Site]) -> str:
    """The first of the three tests that every head fails."""
    if copiers:
        names = listed(map(str, copiers))
        return f"Prefixes are matched and copied by {names}, but the error is not shown to need it."
    if matchers := with_clear_pattern(matching):
        return f"Prefixes are matched by {listed(map(str, matchers))}, but no copying is shown."
    best = by_score(matching).iloc[0]
    return (
        f"The highest prefix matching is {best['name']}'s, {number(best['score'])}. Chance is "
        f"{number(best['chance'])}, and a clear pattern needs {number(clear_bar(best['chance']))}."
    )


def _row_of(table: pd.DataFrame, site: Site) -> pd.Series:
    return table[(table["layer"] == site.layer) & (table["head"] == site.head)].iloc[0]


def _feeders(
    head: Site, earlier: list[Site], matching: Callable[[tuple[Site, ...]], pd.DataFrame]
) -> list[Site]:
    """Those of `earlier` that `head` needs, or all of them if they stand in for each other.

    `matching` gives the prefix matching with some heads ablated.
    """
    intact = _row_of(matching(()), head)
    bar = intact["score"] - _LEAST_LOSS * (intact["score"] - intact["chance"])

    def falls_without(*sites: Site) -> bool:
        ablated = _row_of(matching(sites), head)
        return ablated["score"] < bar and ablated["high"] < intact["low"]

    needed = [site for site in earlier if falls_without(site)]
    return needed or (earlier if falls_without(*earlier) else [])


_WORDING = Wording(
    "Does the model have induction heads?",
    "A head is listed if it passes three tests: it has a clear pattern of prefix matching, its "
    "copying score is above 0, and the error rises when all such heads are ablated together, each "
    "replaced by its mean. It is fed by the previous-token heads without which its prefix matching "
    "falls.",
    {
        "layer": "layer",
        "head": "head",
        "score": "prefix matching",
        "chance": "chance",
        "copying": "copying score",
        "fed_by": "fed by",
        "error": "error, intact",
        "error_without_it": "without this head",
        "error_without_all": "without all listed",
    },
)


@register(
    draw=None,
    findings=induction_findings,
    needs=[require_patterns],
    value="score",
    wording=_WORDING,
)
def induction_heads(
    model: Transformer, *, prompts: int = PROMPTS, seed: int = 0, task: Task | None = None
) -> pd.DataFrame:
    """Find the heads that match prefixes, copy what they attend to, and are needed.

    Returns a row for each, and no rows if there is none. Its `score` is its prefix matching. Such
    heads stand in for each other, so need is judged by `error_without_all`, with all of them
    mean-ablated. `fed_by` names the previous-token heads without which its prefix matching falls.
    """

    @cache
    def matching_without(sites: tuple[Site, ...]) -> pd.DataFrame:
        changed = ablate(model, list(map(str, sites)), seed=seed) if sites else model
        return prefix_matching(changed, prompts=prompts, seed=seed, task=task)

    copied = copying(model, prompts=prompts, seed=seed, task=task)
    matching = matching_without(()).assign(copying=copied["score"])
    candidates = with_clear_pattern(matching[copied["low"] > 0])
    unsettled = with_clear_pattern(matching[(copied["low"] <= 0) & (copied["score"] > 0)])
    rows = []
    if candidates:
        groups = [Intervention(tuple(candidates)), *(Intervention((site,)) for site in candidates)]
        ablator, test = Ablator(model, seed=seed), Test("", task or model.task)
        effects = measure_effects(ablator, groups, test, prompts, seed).table()
        together, alone = effects.iloc[0], effects["error"][1:]
        if together["low"] > 0:
            previous = previous_token(model, prompts=prompts, seed=seed, task=task)
            for site, error in zip(candidates, alone, strict=True):
                earlier = with_clear_pattern(previous[previous["layer"] < site.layer])
                rows.append(
                    _row_of(matching, site).to_dict()
                    | {"layer": site.layer, "head": site.head}
                    | {"fed_by": " ".join(map(str, _feeders(site, earlier, matching_without)))}
                    | {"error": together["intact"], "error_without_it": error}
                    | {"error_without_all": together["error"]}
                )
        elif together["increase"] > 0:
            unsettled += candidates
    columns = ["layer", "head", "score", "chance", "copying", "fed_by", "error"]
    table = pd.DataFrame(rows, columns=[*columns, "error_without_it", "error_without_all"])
    table.attrs["unsettled"] = " ".join(map(str, unsettled))
    table.attrs["is_paired"] = model.layout.is_paired
    table.attrs["why_none"] = "" if rows else _why_none(matching, candidates)
    return table
