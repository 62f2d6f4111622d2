"""The page of `mechicl eval`."""

from collections.abc import Iterator
from typing import Any

import pandas as pd

from mechicl.estimators import Estimator
from mechicl.evaluation import Results
from mechicl.evaluation.language import NON_NUMBERS, language_models, non_number_text
from mechicl.evaluation.tables import ROUNDING
from mechicl.language.numbers import format_of
from mechicl.report.figures import curves
from mechicl.report.page import Page, Section, about_task, provenance
from mechicl.report.tables import cell_text, interval_text
from mechicl.values import flatten

PUBLISHED = "published"
_LISTED = 5
# A few prompts carry the mean if the worst hundredth of them hold this share of the error.
_CARRIED = 0.25
_READING = (
    "Bands are 95% intervals of the mean. One that runs off the top has a distant upper end, or "
    "none, because a few prompts carry the mean. Errors too small to show lie along the bottom."
)


def _is_unsettled(summary: pd.DataFrame) -> pd.Series:
    """Where a few prompts carry the mean, or may. Errors of rounding alone never count."""
    is_carried = (summary["worst_share"] > _CARRIED) | (summary["high"] > 1.5 * summary["error"])
    return is_carried & (summary["relative"] > ROUNDING)


def side_by_side(summary: pd.DataFrame) -> pd.DataFrame:
    """A row for each test and a column for each predictor, with the median by a doubtful mean."""
    wide = summary.pivot_table("error", ["suite", "test"], "predictor", sort=False, dropna=False)
    tests = pd.MultiIndex.from_frame(summary[["suite", "test"]].drop_duplicates())
    wide = wide.reindex(index=tests, columns=summary["predictor"].unique())
    for row in summary[_is_unsettled(summary)].itertuples():
        wide[row.predictor] = wide[row.predictor].astype(object)
        both = f"{cell_text(row.error)} (median {cell_text(row.median)})"
        wide.loc[(row.suite, row.test), row.predictor] = both
    if NON_NUMBERS in summary:
        for name, rows in summary.groupby("predictor", sort=False):
            if rows[NON_NUMBERS].any():
                shares = rows.set_index(["suite", "test"])[NON_NUMBERS]
                wide[f"not numbers from {name}"] = shares.map(lambda share: f"{100 * share:.3g}%")
    if "seeds" in summary:
        for _, rows in summary[summary["seeds"] > 1].groupby(
            ["suite", "test", "seed_mean"], sort=False
        ):
            first = rows.iloc[0]
            spread = f"{cell_text(first['seed_mean'])} ± {cell_text(first['seed_std'])}"
            wide.loc[(first["suite"], first["test"]), f"seeds of {first['predictor']}"] = spread
    wide = wide.reset_index().rename_axis(columns=None)
    untrained = summary.groupby(["suite", "test"], sort=False)["untrained"].any().to_numpy()
    wide.loc[untrained, "test"] += " (untrained)"
    return wide


def _suite_sections(results: Results) -> list[Section]:
    sections = []
    for suite, rows in results.by_length.groupby("suite", sort=False):
        if protocol := results.protocols.get(suite):
            levels = results.summary[results.summary["suite"] == suite]
            # A paper prints few decimals, so its zeros have no place on a log scale.
            levels = levels[~levels["predictor"].str.startswith(PUBLISHED) | (levels["error"] > 0)]
            levels = levels.rename(columns={protocol.axis: protocol.axis_title})
            figures = curves(levels, protocol.axis_title, "error", "predictor", log_y=True)
            caption = protocol.caption
        else:
            figures = curves(rows, "k", "error", "predictor", "test", log_y=True)
            caption = (
                f"Normalised {results.task.objective.name} against the number of examples. Lower "
                "is better."
            )
            for figure, (_, panel) in zip(figures, rows.groupby("test", sort=False), strict=True):
                if panel["untrained"].any():
                    start, end = panel.loc[panel["untrained"], "k"].agg(["min", "max"])
                    figure.add_vrect(start, end, fillcolor="#999999", opacity=0.15, line_width=0)
            if rows["untrained"].any():
                caption += " Grey marks positions or dimensions that a model was not trained on."
        known = results.task.suites
        title = f"{suite}: {known[suite].summary}" if suite in known else str(suite)
        sections.append(Section(title, f"{caption} {_READING}", figures))
    return sections


def _summary_section(results: Results) -> Section:
    caption = "Errors over the later half of each prompt. All predictors saw the same prompts."
    if _is_unsettled(results.summary).any():
        caption += (
            " Where a median follows, a few prompts carry the mean, which may be much larger than "
            "measured. The median is the error on a typical prompt."
        )
    if results.summary["untrained"].any():
        caption += " An untrained test has positions or dimensions that a model never trained on."
    for suite, protocol in results.protocols.items():
        caption += f" The rows of {suite} follow {protocol.paper} instead. {protocol.caption}"
    if "seeds" in results.summary:
        caption += " Over seeds, ± is the standard deviation."
    return Section("Summary", caption, table=side_by_side(results.summary))


def language_notes(results: Results) -> Iterator[str]:
    """How each language model was asked, and how many of its answers were not numbers."""
    for name, model in language_models(results.predictors).items():
        shares = results.by_length.loc[results.by_length["predictor"] == name, NON_NUMBERS]
        yield f"{format_of(model)} {non_number_text(shares.mean())}"


def findings(results: Results) -> Iterator[str]:
    """For each model, or each estimator if there is none: its first test, and where it fails."""
    yield about_task(results.task)
    yield from language_notes(results)
    models = [name for name, p in results.predictors.items() if not isinstance(p, Estimator)]
    for name in models or results.predictors:
        rows = results.summary[results.summary["predictor"] == name]
        first = rows.iloc[0]
        sentence = (
            f"{name} has a mean error of {cell_text(first['error'])} "
            f"({interval_text(first['low'], first['high'])}) on “{first['test']}”, and a median of "
            f"{cell_text(first['median'])} "
            f"({interval_text(first['median_low'], first['median_high'])})."
        )
        if _is_unsettled(rows).iloc[0]:
            is_few = results.options["prompts"] < 100 and first["suite"] not in results.protocols
            worst_ones = "the worst one holds" if is_few else "the worst 1% hold"
            sentence += (
                f" A few prompts carry that mean: {worst_ones} {first['worst_share']:.0%} of it, "
                "so the median is the firmer figure."
            )
        if len(rows) > 1:
            worst = rows.sort_values("relative", ascending=False).drop_duplicates("test")[:_LISTED]
            shares = "; ".join(f"{r.test} ({r.relative:.0%})" for r in worst.itertuples())
            trivial = results.task.objective.trivial_name
            sentence += f" As a share of the error of {trivial}, its worst are {shares}."
        yield sentence


def _footer(results: Results) -> dict[str, dict[str, Any]]:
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
    return {"tests": tested} | provenance(results.predictors.values()) | estimators


def results_page(results: Results) -> Page:
    """The page of `mechicl eval`, from what `mechicl.measure` returns."""
    sections = [_summary_section(results), *_suite_sections(results)]
    return Page("Out-of-distribution tests", list(findings(results)), sections, _footer(results))
