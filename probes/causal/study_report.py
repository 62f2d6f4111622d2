"""The page of `mechicl ablate`, built from the study's table alone."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go
import torch

from mechicl.errors import NotApplicable, UserError
from mechicl.evaluation.predictors import name_of
from mechicl.files import write_atomically
from mechicl.language import PREFIX, LanguageModel
from mechicl.model import Model
from mechicl.probes.causal.effects import has_learnt
from mechicl.probes.causal.study import (
    BEST_MATCHING,
    INDUCTION,
    RANDOM,
    TRAINED,
    Plan,
    run_study,
    run_word_study,
)
from mechicl.probes.causal.word_effects import ERROR_TEXT, WITHOUT_EXAMPLES
from mechicl.probes.tables import distinct_names, widen_dots
from mechicl.probes.wording import listed, too_few
from mechicl.report import Page, Section, add_level, dots
from mechicl.report.figures.axes import log_axis
from mechicl.report.page import Document, about_task, provenance
from mechicl.store import load
from mechicl.table_text import cell_text, to_csv, to_json
from mechicl.tasks import Objective

# Replacements disagree on a site if one doubles the error or raises it by this share of the
# trivial predictor's, and another raises it by under a third as much, with intervals apart.
MATERIAL, FACTOR = 0.1, 3
_GROUPS = {
    "chosen": ("Chosen sites", ""),
    "whole": (
        "Attention against MLP",
        "Removing a part afterwards is a different experiment from training without it.",
    ),
    "layer": ("By layer", ""),
    "head": ("Every head", "Heads that stand in for each other can each look unimportant."),
    "induction": (
        "Induction heads against random heads",
        "The control is the mean over random sets of as many other heads from the same layers.",
    ),
}
_READING = (
    "Each panel is one test. A dot is the error with that part ablated, and its colour says what "
    "replaces the part. Its bar is the 95% interval of the change from the intact model, which is "
    "the solid line. The dotted line is the trivial predictor, here {trivial}."
)


@dataclass(frozen=True, repr=False)
class AblationReport(Document):
    """An ablation study's `table` and `page`. In a notebook it shows as that page."""

    table: pd.DataFrame
    page: Page

    def as_page(self) -> Page:
        """Give the page, with its findings and figures."""
        return self.page

    def save(self, path: str | Path) -> Path:
        """Write the page, and its table beside it as NAME.table.csv and NAME.table.json."""
        write_atomically(Path(path).with_suffix(".table.csv"), to_csv(self.table))
        write_atomically(Path(path).with_suffix(".table.json"), to_json(self.table))
        return super().save(path)


def ablation_report(
    model: Model | LanguageModel | str | Path | None = None,
    plan: Plan | str | Path | None = None,
    device: torch.device | str = "cpu",
) -> AblationReport:
    """Ablate the parts of `model`, and of the plan's runs, to find which ones they need.

    `plan` may be the path of a TOML file. The report's table has a row for each run, test, site and
    replacement, with the `error` and its `increase` over `intact`.
    """
    plan = plan if isinstance(plan, Plan) else Plan() if plan is None else Plan.read(plan)
    given = dict.fromkeys([*([] if model is None else [model]), *plan.runs])
    if not given:
        raise UserError("Name a run to ablate, or list some under `runs` in the plan.")
    kinds = {isinstance(each, LanguageModel) or str(each).startswith(PREFIX) for each in given}
    if len(kinds) > 1:
        raise UserError("Runs and language models share no test. Ablate each kind by itself.")
    is_text = kinds.pop()
    plan = plan.for_text() if is_text else plan.for_runs()
    opened = [_open(each, device) for each in given]
    models = dict(zip(distinct_names(each.name for each in opened), opened, strict=True))
    beside = {name: load(name, device=device) for name in plan.beside}
    if is_text:
        table, about = run_word_study(plan, models), [_about_words(plan)]
        trivial = dict.fromkeys(models, WITHOUT_EXAMPLES)
    else:
        table = run_study(plan, models, beside)
        about = list(dict.fromkeys(about_task(each.task) for each in opened))
        trivial = {name: each.task.objective.trivial_name for name, each in models.items()}
    footer = {
        name: facts
        for name, each in (beside | models).items()
        for facts in provenance([each]).values()
    }
    footer["plan"] = {key: value for key, value in plan.dump().items() if value is not None}
    opening, parts = list(findings(table, trivial)), list(sections(table, trivial))
    title = f"Ablation report: {', '.join(models)}"
    return AblationReport(table, Page(title, opening, parts, footer, about))


def _about_words(plan: Plan) -> str:
    return (
        f"Each of {plan.prompts} prompts has {plan.examples} examples from a word list, and a "
        f"query. The error is {ERROR_TEXT}."
    )


def _open(model: object, device: torch.device | str) -> Any:
    if isinstance(model, str | Path):
        is_text = str(model).startswith(PREFIX)
        return LanguageModel(str(model), device) if is_text else load(model, device=device)
    if not isinstance(model, Model | LanguageModel):
        raise NotApplicable(f"{name_of(model)} has no sites to ablate. A trained run has.")
    return model


def sections(table: pd.DataFrame, trivial: Mapping[str, str]) -> Iterator[Section]:
    several = table["run"].nunique() > 1
    for (run, group), rows in table.groupby(["run", "group"], sort=False):
        title, remark = _GROUPS[group]
        bounded = rows.assign(
            error_low=(rows["intact"] + rows["low"]).clip(lower=0),
            error_high=rows["intact"] + rows["high"],
        )
        figures = dots(bounded, "site", "error", "replacement", "test", log=True)
        for figure, (_, panel) in zip(figures, rows.groupby("test", sort=False), strict=True):
            _add_levels(figure, panel)
        parts = _heads_of(rows) if group == "induction" else None
        caption = f"{_READING.format(trivial=trivial[run])} {remark}"
        yield Section(f"{title}: {run}" if several else title, caption, figures, parts)


def _add_levels(figure: go.Figure, panel: pd.DataFrame) -> None:
    """The axis reaches to both lines, so that a small change looks small."""
    levels = panel.iloc[0][["intact", "zero_error"]].astype(float)
    drawn = pd.Series([*np.concatenate([trace.x for trace in figure.data]), *levels[levels > 0]])
    margin = max(1.1, (drawn.max() / drawn.min()) ** 0.12)
    figure.update_xaxes({"dtick": None, "tickformat": None} | log_axis(drawn))
    widen_dots(figure, drawn.min() / margin, drawn.max() * margin)
    add_level(figure, levels["intact"], "intact", axis="x", dash="solid")
    add_level(figure, levels["zero_error"], "trivial", axis="x")


def _heads_of(rows: pd.DataFrame) -> pd.DataFrame:
    named = rows[["site", "parts"]].drop_duplicates()
    return named.set_axis(["row", "heads ablated together, for each draw"], axis=1)


def findings(table: pd.DataFrame, trivial: Mapping[str, str] | None = None) -> Iterator[str]:
    """`trivial` names each run's trivial predictor, which by default predicts 0."""
    for run, rows in table.groupby("run", sort=False):
        prefix = f"{run}: " if table["run"].nunique() > 1 else ""
        trivial_name = trivial[run] if trivial else Objective.trivial_name
        yield from (prefix + sentence for sentence in _sentences(rows, trivial_name))


def _error_text(row: pd.Series) -> str:
    relation = "for" if row["replacement"] == TRAINED else "without"
    doubt = " (no clear change)" if row["low"] <= 0 <= row["high"] else ""
    return f"{cell_text(row['error'])} {relation} {row['site']}{doubt}"


def _sentences(rows: pd.DataFrame, trivial_name: str) -> Iterator[str]:
    levels = rows.drop_duplicates("test")
    yield "Intact, the error is {}.".format(
        "; ".join(
            f"{cell_text(r.intact)} on “{r.test}” ({cell_text(r.zero_error)} for {trivial_name})"
            for r in levels.itertuples()
        )
    )
    first = rows[rows["test"] == rows["test"].iloc[0]]
    if not has_learnt(*first.iloc[0][["intact", "zero_error"]]):
        yield (
            f"On “{first['test'].iloc[0]}” the model does no better than {trivial_name}, so these "
            "ablations cannot tell which parts the task needs."
        )
    mode = "mean" if (first["replacement"] == "mean").any() else first["replacement"].iloc[0]
    main = first[first["replacement"].isin([mode, TRAINED])]

    def errors_of(group: str) -> str:
        chosen = main[main["group"] == group]
        chosen = chosen.nlargest(3, "error") if group in ("head", "chosen") else chosen
        return ", ".join(_error_text(row) for _, row in chosen.iterrows())

    where = f"With {mode} replacement on “{first['test'].iloc[0]}”"
    openings = {
        "chosen": f"{where}, the error is",
        "whole": f"{where}, the error is",
        "head": "Among single heads, the largest errors are",
    }
    yield from (
        f"{opening} {errors_of(group)}." for group, opening in openings.items() if errors_of(group)
    )
    sites = set(main["site"])
    if BEST_MATCHING in sites:
        yield f"No head matches prefixes clearly. The error is {errors_of('induction')}."
    elif INDUCTION in sites:
        names = main.loc[main["site"] == INDUCTION, "parts"].item()
        control = "" if RANDOM in sites else " With one head in a layer, there is no control."
        errors = errors_of("induction")
        yield f"Prefixes are clearly matched by {names}. The error is {errors}.{control}"
    yield from _disagreements(rows[rows["replacement"] != TRAINED])


def _disagreements(rows: pd.DataFrame) -> Iterator[str]:
    split, unsettled = [], dict[str, None]()
    for (site, test), cells in rows.groupby(["site", "test"], sort=False):
        least, most = cells.loc[cells["increase"].idxmin()], cells.loc[cells["increase"].idxmax()]
        large = most["increase"] > max(
            min(MATERIAL * most["zero_error"], most["intact"]), FACTOR * least["increase"]
        )
        if large and most["low"] > least["high"]:
            split.append((site, test, least, most))
        elif large:
            unsettled[site] = None
    if split:
        site, test, least, most = split[0]
        names = list(dict.fromkeys(entry[0] for entry in split))
        others = " and others" if len(names) > 8 else ""
        yield (
            "The replacements disagree on "
            f"{', '.join(names[:8])}{others}. "
            f"For {site} on “{test}”, the error is "
            f"{cell_text(most['error'])} with {most['replacement']} "
            f"and {cell_text(least['error'])} with {least['replacement']}. Report "
            "the replacement with any such claim."
        )
    elif unsettled:
        yield too_few(f"the replacements agree on {listed(unsettled)}")
    elif rows["replacement"].nunique() > 1:
        yield f"The replacements agree, within a factor of {FACTOR}, on every site that matters."
