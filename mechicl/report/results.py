"""The page of `mechicl eval`."""

from collections.abc import Iterator
from typing import Any

import pandas as pd
import plotly.graph_objects as go

from mechicl.errors import UserError
from mechicl.estimators import Estimator
from mechicl.evaluation import Results
from mechicl.evaluation.language import NON_NUMBERS, language_models, non_number_text
from mechicl.evaluation.predictors import task_of
from mechicl.evaluation.scoring import ERROR, KL
from mechicl.evaluation.suites import build_tests
from mechicl.language.numbers import format_of
from mechicl.report.figures import curves, dots
from mechicl.report.glossary import terms_in
from mechicl.report.page import Marked, Page, Section, about_task, provenance
from mechicl.report.standing import beside_baselines, failures, models_of, standing_of
from mechicl.report.summary import is_unsettled, measures_of, side_by_side
from mechicl.report.table_findings import table_findings
from mechicl.table_text import cell_text, interval_text
from mechicl.values import flatten

PUBLISHED = "published"
_LISTED = 5
# So many times the trivial predictor's error looks like a fault, unless it is explained.
_SPIKE = 10
_NAMED_IN_TITLE = 3
_READING = (
    "Bands and bars are 95% intervals of the mean. A hollow mark shows one whose end is far "
    "off the plot, or infinite, because a few prompts carry the mean."
)


def _drawn_measures(rows: pd.DataFrame) -> list[str]:
    """KL is the error less the part that no predictor could remove, so it stands in for it."""
    if KL in rows and rows[KL].notna().all():
        return [KL]
    return [name for name in (ERROR, "accuracy") if name in rows]


def _figures(results: Results, rows: pd.DataFrame, measure: str) -> list[go.Figure]:
    """By the number of examples, or as dots where the tests score only one such number."""
    is_log, headings = measure in (ERROR, KL), measures_of(results)
    look: dict[str, Any] = {"headings": headings, "order": list(results.predictors)}
    if rows.groupby("test")["k"].nunique().max() == 1:
        return dots(rows, "test", measure, "predictor", log=is_log, **look)
    figures = curves(rows, "k", measure, "predictor", "test", log_y=is_log, **look)
    for figure, (_, panel) in zip(figures, rows.groupby("test", sort=False), strict=True):
        if panel["untrained"].any():
            start, end = panel.loc[panel["untrained"], "k"].agg(["min", "max"])
            shade = {"fillcolor": "#999999", "opacity": 0.15, "line_width": 0}
            figure.add_shape(type="rect", x0=start, x1=end, y0=0, y1=1, yref="paper", **shade)
    return figures


def suite_section(results: Results, suite: str) -> Section:
    """The figures of one suite."""
    headings = measures_of(results)
    if protocol := results.protocols.get(suite):
        levels = results.summary[results.summary["suite"] == suite]
        # A paper prints few decimals, so its zeros have no place on a log scale.
        levels = levels[~levels["predictor"].str.startswith(PUBLISHED) | (levels["error"] > 0)]
        headings |= {protocol.axis: protocol.axis_title}
        look: dict[str, Any] = {"headings": headings, "order": list(results.predictors)}
        figures = curves(levels, protocol.axis, ERROR, "predictor", log_y=True, **look)
        caption = protocol.caption
    else:
        rows = results.by_length[results.by_length["suite"] == suite]
        measures = _drawn_measures(rows)
        figures = [figure for name in measures for figure in _figures(results, rows, name)]
        caption = f"Each predictor's {headings[measures[0]]}, of which less is better"
        caption += ", and its accuracy." if "accuracy" in measures else "."
        if (rows.loc[rows["predictor"] == "least-squares", "relative"] > _SPIKE).any():
            caption += (
                " Least squares has a spike where the examples just suffice to fit its "
                "coefficients, since it then fits any noise in them exactly."
            )
        if any(figure.layout.shapes for figure in figures):
            caption += " Grey marks positions or dimensions that a model was not trained on."
    known = results.task.suites
    title = f"{suite}: {known[suite].summary}" if suite in known else str(suite)
    return Section(title, f"{caption} {_READING}", figures, anchor=suite)


def summary_section(results: Results) -> Section:
    """A table of every test for each measure."""
    summary = results.summary
    counted = "the later half" if results.task.objective.scores_all else "the scored points"
    caption = f"Means over {counted} of each prompt. All predictors saw the same prompts."
    if results.task.objective.scores_all and (summary["k_from"] == summary["k_to"]).any():
        caption += " Where a model was trained on a prompt's last point alone, only that counts."
    if is_unsettled(summary).any():
        caption += (
            " Where a median follows, a few prompts carry the mean, which may be much larger than "
            "measured. The median is the error on a typical prompt."
        )
    if summary["untrained"].any():
        caption += " An untrained test has positions or dimensions that a model never trained on."
    for suite, protocol in results.protocols.items():
        caption += f" The rows of {suite} follow {protocol.paper} instead. {protocol.caption}"
    if "seeds" in summary:
        caption += " Over seeds, ± is the standard deviation."
    tables = {
        words[0].upper() + words[1:]: side_by_side(summary, name)
        for name, words in measures_of(results).items()
    }
    # The columns are predictors, whose names are their owners' own.
    names = {name: name for table in tables.values() for name in table}
    return Section(
        "Summary", f"{caption} A heading sorts its table.", tables=tables, headings=names
    )


def language_notes(results: Results) -> Iterator[str]:
    """How each language model was asked, and how many of its answers were not numbers."""
    for name, model in language_models(results.predictors).items():
        shares = results.by_length.loc[results.by_length["predictor"] == name, NON_NUMBERS]
        yield f"{format_of(model)} {non_number_text(shares.mean())}"


def verdicts(results: Results) -> Iterator[Marked]:
    """Whether each model has learnt its task, if that is among the tests."""
    models = models_of(results)
    for name in models:
        if standing := standing_of(results, name):
            yield standing.finding("This model" if len(models) == 1 else name)


def findings(results: Results) -> Iterator[str]:
    """For each model, or each estimator if there is none: its first test, and where it fails."""
    yield from table_findings(results)
    models = models_of(results)
    for name in models or results.predictors:
        rows = results.summary[results.summary["predictor"] == name]
        first = rows.iloc[0]
        sentence = (
            f"{name} has a mean error of {cell_text(first['error'])} "
            f"({interval_text(first['low'], first['high'])}) on “{first['test']}”, and a median of "
            f"{cell_text(first['median'])} "
            f"({interval_text(first['median_low'], first['median_high'])})."
        )
        if is_unsettled(rows).iloc[0]:
            is_few = results.options["prompts"] < 100 and first["suite"] not in results.protocols
            worst_ones = "the worst one holds" if is_few else "the worst 1% hold"
            sentence += (
                f" A few prompts carry that mean: {worst_ones} {first['worst_share']:.0%} of it, "
                "so the median is the firmer figure."
            )
        if name in language_models(results.predictors):  # which has no verdict to give it a scale
            sentence += f" {beside_baselines(results, first)}"
        yield sentence
        if behind := list(failures(results, name, name) if models else ()):
            yield from behind
        elif len(rows) > 1:
            worst = rows.sort_values("relative", ascending=False).drop_duplicates("test")[:_LISTED]
            shares = "; ".join(f"{r.test} ({r.relative:.0%})" for r in worst.itertuples())
            trivial = results.task.objective.trivial_name
            yield f"As a share of the error of {trivial}, the worst for {name} are {shares}."
    yield from language_notes(results)


def _about_protocols(results: Results) -> Iterator[str]:
    """What the axis of a paper's own test means, and where on it each model was trained."""
    for suite, protocol in results.protocols.items():
        for term, definition in terms_in(protocol.axis_title).items():
            yield f"{term} is {definition[0].lower()}{definition[1:]}"
        tests = build_tests([suite], results.task)
        for name in models_of(results):
            if trained := task_of(results.predictors[name]):
                same = [t.name for t in tests if t.task.replace(points=trained.points) == trained]
                if same:
                    yield f"{name} was trained at {same[0]}."
                else:
                    yield f"{name} was trained on other prompts than any of {suite}."


def footer_of(results: Results) -> dict[str, dict[str, Any]]:
    """The settings of the tests, the models and the estimators."""
    estimators = {
        name: flatten(each.model_dump(mode="json", exclude={"task"}))
        for name, each in {**results.predictors, **results.estimators}.items()
        if isinstance(each, Estimator)
    }
    tested: dict[str, Any] = {
        name: f"the prompts of {each.paper}" for name, each in results.protocols.items()
    }
    if not results.summary["suite"].isin(list(tested)).all():
        tested |= dict(results.options) | flatten({"task": results.task.dump()})
    models = {
        name: facts if name == own_name else {"model": own_name} | facts
        for name, each in results.predictors.items()
        for own_name, facts in provenance([each]).items()
    }
    return {"tests": tested} | models | estimators


def results_page(results: Results) -> Page:
    """Make the page of `mechicl eval`, from the results that `mechicl.measure` returns."""
    if not isinstance(results, Results):
        raise UserError("A page needs the whole results, from mechicl.measure and not evaluate.")
    suites = results.by_length["suite"].unique()
    sections = [summary_section(results), *(suite_section(results, suite) for suite in suites)]
    names = models_of(results) or list(results.predictors)
    named = ", ".join(names) if len(names) <= _NAMED_IN_TITLE else f"{len(names)} predictors"
    set_up = [about_task(results.task), " ".join(dict.fromkeys(_about_protocols(results)))]
    opening: list[str | Marked] = [*verdicts(results), *findings(results)]
    title = f"Tests of {named}"
    return Page(title, opening, sections, footer_of(results), list(filter(None, set_up)))
