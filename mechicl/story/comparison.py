"""Several models beside each other: what they are, and which does better."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import pandas as pd

from mechicl.evaluation import Results
from mechicl.evaluation.scoring import KL
from mechicl.model import Architecture, Model
from mechicl.probes.wording import listed
from mechicl.report import Section
from mechicl.report.page import about_task
from mechicl.report.standing import UNSHIFTED, models_of
from mechicl.table_text import cell_text
from mechicl.tasks.shifts import IN_DISTRIBUTION

_ONE_RUN_EACH = "That compares these runs, and other seeds may differ."


def description(model: Model) -> dict[str, str]:
    """The first rows of the table: what kind of model this is, and how long it trained."""
    facts = {"model": _kind(model), "weights": f"{sum(w.numel() for w in model.parameters()):,}"}
    if origin := model.origin:
        facts["steps of training"] = f"{origin.step:,}"
    return facts


def introduction(model: Model) -> str:
    """What a model is and what it is to do, for a reader who has not met it."""
    trained = f", trained for {origin.step:,} steps" if (origin := model.origin) else ""
    return f"This is {_kind(model)}{trained}. {about_task(model.task)}"


def _kind(model: Model) -> str:
    shape = model.blueprint
    if not isinstance(shape, Architecture):
        return f"a model of the kind {shape.kind}"
    mixing = shape.mixer if shape.has_attention else "MLPs alone"
    if shape.has_attention and shape.mixer_class.uses_heads:
        mixing = f"{shape.heads}-head {mixing}"
    layers = "1 layer" if shape.layers == 1 else f"{shape.layers} layers"
    loops = f", looped {shape.loops} times" if shape.loops > 1 else ""
    return f"a model with {layers} of width {shape.width} and {mixing}{loops}"


def table_of(facts: Mapping[str, Mapping[str, Any]]) -> Section:
    """A column for each model, and a row for each fact that any has."""
    rows = list(dict.fromkeys(key for own in facts.values() for key in own))
    cells = {name: pd.Series(map(own.get, rows), dtype=object) for name, own in facts.items()}
    table = pd.DataFrame(cells)
    table.insert(0, "", rows, allow_duplicates=True)
    caption = (
        "Models of one task saw the same prompts. A cell is empty where its question does not "
        "apply. Heads' numbers do not correspond between runs."
    )
    return Section("Side by side", caption, table=table, headings={name: name for name in facts})


def which_is_better(tests: Sequence[Results]) -> str:
    """Sentences on each task that several models share, or none if no task is shared."""
    shared = [results for results in tests if len(models_of(results)) > 1]
    sentences = [sentence for results in shared for sentence in _ranking(results)]
    return " ".join([*sentences, _ONE_RUN_EACH]) if sentences else ""


def _ranking(results: Results) -> Iterator[str]:
    rows = results.summary[results.summary["predictor"].isin(models_of(results))]
    # A mean error's interval is often open, so it could never settle a comparison.
    has_truth = KL in rows and rows[KL].notna().all()
    measure, words = (KL, "KL to the truth") if has_truth else ("median", "median error")
    leads = pd.DataFrame(
        _lead(own, measure) for _, own in rows.groupby(["suite", "test"], sort=False)
    )
    own = leads[leads["suite"] == IN_DISTRIBUTION].iloc[0]
    shifts = leads[~leads["suite"].isin(UNSHIFTED)].drop_duplicates("test")
    if own["is_clear"]:
        yield f"On fresh prompts, {own['best']} has the lowest {words}: {own['numbers']}."
    else:
        yield f"On fresh prompts, none clearly has the lowest {words}: {own['numbers']}."
    clear = shifts[shifts["is_clear"]]
    if len(clear):
        wins = [f"{name} on {count}" for name, count in clear["best"].value_counts().items()]
        widest = clear.loc[clear["share"].idxmin()]
        yield (
            f"Of {len(shifts)} shifted tests, the clear best is {listed(wins)}. The gap is widest "
            f"on “{widest['test']}”: {widest['numbers']}."
        )
    elif len(shifts):
        yield "None is clearly best on a shifted test."


def _lead(rows: pd.DataFrame, measure: str) -> dict[str, Any]:
    """The best model on one test. Its lead is clear if no other's interval meets its own."""
    ranked = rows.sort_values(measure, kind="stable")
    best, others = ranked.iloc[0], ranked.iloc[1:]
    numbers = (
        f"{row['predictor']} has {cell_text(row[measure])}" for _, row in ranked[:2].iterrows()
    )
    is_clear = bool((best[f"{measure}_high"] < others[f"{measure}_low"]).all())
    return {
        "suite": best["suite"],
        "test": best["test"],
        "best": best["predictor"],
        "is_clear": is_clear,
        "share": best[measure] / others[measure].iloc[0] if is_clear else 1.0,
        "numbers": " and ".join(numbers),
    }
