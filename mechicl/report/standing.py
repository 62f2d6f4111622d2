"""Whether a model has learnt its task, and where it falls short, judged against the baselines."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import pandas as pd

from mechicl.estimators import Estimator
from mechicl.evaluation import Results
from mechicl.evaluation.predictors import about
from mechicl.evaluation.scoring import KL
from mechicl.evaluation.tables import ROUNDING
from mechicl.report.linear_layer import best_step_error
from mechicl.report.page import Marked
from mechicl.table_text import cell_text
from mechicl.tasks.shifts import IN_DISTRIBUTION
from mechicl.tasks.table import TRAINING_ROWS

Verdict = Literal["learnt", "at its limit", "partly", "not learnt", "cannot tell"]
# Shares of the way from the trivial predictor to the yardstick.
LEARNT, PARTLY = 0.9, 0.5
# A baseline is a yardstick if it removes this share of the error that could be removed.
_GOOD_BASELINE = 0.5
# Under this gain on the trivial predictor, a model has learnt nothing by any yardstick.
_NO_GAIN = 0.02
_FEWEST_PROMPTS = 32
_TOO_FEW = f"It takes {_FEWEST_PROMPTS} prompts or more to tell."
_LISTED = 3
UNSHIFTED = [IN_DISTRIBUTION, TRAINING_ROWS]
_PHRASES: dict[Verdict, tuple[str, str]] = {
    "learnt": ("has learnt its task", "still does its task"),
    "at its limit": (
        "has learnt as much of its task as one linear layer can",
        "still does as much of its task as one linear layer can",
    ),
    "partly": ("has only partly learnt its task", "does its task only in part"),
    "not learnt": ("has not learnt its task", "does not do its task"),
    "cannot tell": ("may or may not have learnt its task", "may or may not do its task"),
}


@dataclass(frozen=True)
class Standing:
    """A model on its own task. `evidence` gives the numbers behind the verdict.

    `is_close` says that other prompts could well have given another verdict.
    """

    verdict: Verdict
    evidence: str
    is_changed: bool
    is_close: bool = False

    def finding(self, subject: str = "This model") -> Marked:
        """The verdict and its evidence, in sentences."""
        phrase, evidence = _PHRASES[self.verdict][self.is_changed], self.evidence
        if self.is_close:
            phrase = f"probably {phrase}"
            evidence += " That is a close call, which more prompts could change."
        if self.is_changed:
            phrase += " as it has been changed"
        tone = "bad" if self.verdict == "not learnt" else ""
        return Marked(f"{subject} {phrase}. {evidence}", tone=tone)


def models_of(results: Results) -> list[str]:
    """The names of the predictors that are no estimators."""
    return [name for name, each in results.predictors.items() if not isinstance(each, Estimator)]


def _best_baselines(results: Results) -> pd.DataFrame:
    """On each test, the row of the estimator with the lowest error."""
    summary = results.summary
    estimators = summary["predictor"].isin(results.predictors.keys() - models_of(results))
    best = summary[estimators].sort_values("error", kind="stable")
    return best.drop_duplicates(["suite", "test"]).set_index(["suite", "test"])


def standing_of(results: Results, name: str) -> Standing | None:
    """Judge a model on the task that it was made for. It is None if the results lack that task."""
    facts, summary = about(results.predictors[name]), results.summary
    rows = summary[(summary["predictor"] == name) & (summary["suite"] == IN_DISTRIBUTION)]
    if rows.empty or facts.task != results.task:
        return None
    own, baselines = rows.iloc[0], _best_baselines(results)
    test = (own["suite"], own["test"])
    best = baselines.loc[test] if test in baselines.index else None
    origin = facts.origin
    is_changed = bool(origin and (origin.edited or origin.interventions or origin.hooks))
    trivial_name = results.task.objective.trivial_name
    if results.options["prompts"] < _FEWEST_PROMPTS:
        return Standing("cannot tell", _TOO_FEW, is_changed)
    if not np.isfinite(own["relative"]):
        return Standing(
            "cannot tell", f"On this task, {trivial_name} is already exact.", is_changed
        )

    trivial = own["error"] / own["relative"] if own["relative"] else np.inf
    has_truth = pd.notna(own.get(KL))
    # Where the truth is known, not even it could remove the error that KL leaves out.
    removable = 1 - (own["error"] - own[KL]) / trivial if has_truth else 1.0
    gain, gains = (
        1 - own["relative"],
        _Gains(removable, 0 if best is None else 1 - best["relative"]),
    )
    evidence = _evidence(own, best if gains.best > _NO_GAIN * removable else None, trivial_name)
    if gains.verdict(gain) != "learnt" and (step_error := best_step_error(results, name)):
        gains = replace(gains, step=1 - step_error / trivial)
        evidence += (
            " A single layer of linear attention can at best take one step of gradient descent, "
            f"and the best such step has {cell_text(step_error)}."
        )
    verdict = gains.verdict(gain)
    if verdict == "cannot tell":
        evidence += " No baseline here is good enough to show what is possible."
        return Standing(verdict, evidence, is_changed)
    if verdict == "learnt" and gain < LEARNT * removable:
        evidence += " The verdict rests on that baseline, which need not be the best possible."
    # The interval's high end is often open, so the reach of its low end serves for both.
    margin = (own[KL] - own[f"{KL}_low"] if has_truth else own["error"] - own["low"]) / trivial
    is_close = any(gains.verdict(end) != verdict for end in (gain - margin, gain + margin))
    return Standing(verdict, evidence, is_changed, is_close)


@dataclass(frozen=True)
class _Gains:
    """The shares of the trivial predictor's error that the yardsticks remove.

    They are the truth, the best baseline and, for one linear layer, the best gradient step.
    """

    removable: float
    best: float
    step: float = 0.0

    def verdict(self, gain: float) -> Verdict:
        # Exact methods are beyond one linear layer, so it is held to the step alone.
        if min(gain, self.step) > _NO_GAIN and gain >= PARTLY * self.step:
            return "at its limit" if gain >= LEARNT * self.step else "partly"
        if gain <= _NO_GAIN * self.removable or gain < PARTLY * self.best:
            return "not learnt"
        if gain >= LEARNT * max(self.removable, self.best):
            return "learnt"
        if self.best >= _GOOD_BASELINE * self.removable:
            return "learnt" if gain >= LEARNT * self.best else "partly"
        return "cannot tell"


def _evidence(own: pd.Series, best: pd.Series | None, trivial_name: str) -> str:
    levels = []
    if own["relative"]:
        levels.append(f"{trivial_name} has {cell_text(own['error'] / own['relative'])}")
    if best is not None:
        levels.append(
            f"the best baseline, {best['predictor']}, {_has(best['error'], best['relative'])}"
        )
    evidence = f"Its error on fresh prompts is {cell_text(own['error'])}"
    evidence += f", where {' and '.join(levels)}." if levels else "."
    if "accuracy" in own:
        beside = "" if best is None else f", and that baseline's {best['accuracy']:.1%}"
        evidence += f" Its accuracy is {own['accuracy']:.1%}{beside}."
    if pd.notna(own.get(KL)):
        evidence += f" Its KL to the truth is {cell_text(own[KL])}."
    return evidence


def beside_baselines(results: Results, row: pd.Series) -> str:
    """A sentence that sets one row of the summary beside the simpler predictors' errors."""
    trivial_name, best = results.task.objective.trivial_name, _best_baselines(results)
    words = f"Its mean error is {row['relative']:.0%} of that of {trivial_name}"
    if (test := (row["suite"], row["test"])) in best.index:
        name, relative = best.loc[test][["predictor", "relative"]]
        words += f", where the best baseline, {name}, has {relative:.0%}"
    return f"{words}."


def _has(error: float, relative: float) -> str:
    return "is exact" if relative < ROUNDING else f"has {cell_text(error)}"


def shortfalls(results: Results, name: str) -> pd.DataFrame | None:
    """The shifts on which a model is clearly behind the best baseline, the furthest first.

    It is None if there are no shifts or no baselines. Behind means that the model's error, at the
    low end of its interval, gives up a tenth of the baseline's gain on the trivial predictor.
    """
    behind = _behind(results, name)
    return None if behind is None else behind[behind["is_clear"]].drop_duplicates("test")


def _behind(results: Results, name: str) -> pd.DataFrame | None:
    """As `shortfalls`, but going by the mean. `is_clear` says where the interval agrees."""
    summary, best = results.summary, _best_baselines(results)
    own = summary[(summary["predictor"] == name) & ~summary["suite"].isin(UNSHIFTED)]
    if own.empty or best.empty:
        return None
    rows = own.join(best[["predictor", "error", "relative"]].add_prefix("best_"), ["suite", "test"])
    least = rows["relative"] * rows["low"] / rows["error"] - rows["best_relative"]
    allowed = ((1 - LEARNT) * (1 - rows["best_relative"])).clip(lower=_NO_GAIN)
    rows = rows.assign(behind=rows["relative"] - rows["best_relative"], is_clear=least > allowed)
    return rows[rows["behind"] > allowed].sort_values("behind", ascending=False)


def behind_on(results: Results, name: str, subject: str) -> str:
    """Sentences that count a model's `shortfalls`, and the tests that the prompts leave open."""
    summary, behind = results.summary, _behind(results, name)
    assert behind is not None
    clear = behind.loc[behind["is_clear"], "test"].unique()
    if not len(clear) and results.options["prompts"] < _FEWEST_PROMPTS and not results.protocols:
        return f"{subject} may or may not fall behind the best baseline. {_TOO_FEW}"
    count = summary.loc[~summary["suite"].isin(UNSHIFTED), "test"].nunique()
    # A paper's own suite may include the training task.
    kind = "" if results.protocols else " with prompts unlike those of training"
    how, share = "does", f"{len(clear) or 'none'} of {count} tests"
    if count == 1:
        how, share = "does" if len(clear) else "does not do", "the one test"
    words = f"{subject} {how} clearly worse than the best baseline on {share}{kind}"
    if len(clear):
        words += f": “{clear[0]}”" if len(clear) == 1 else f", most on “{clear[0]}”"
    if len(open_tests := behind.loc[~behind["test"].isin(clear), "test"].unique()):
        return (
            f"{words}. It may be behind on {_first_of(open_tests)}, but these prompts cannot tell."
        )
    return f"{words}."


def _first_of(tests: Sequence[str]) -> str:
    others = f" and {len(tests) - 1} more" if len(tests) > 1 else ""
    return f"“{tests[0]}”{others}"


def failures(results: Results, name: str, subject: str) -> Iterator[str]:
    """Where a model is behind the baselines, in sentences."""
    behind = shortfalls(results, name)
    if behind is None:
        return
    sentences = [behind_on(results, name, subject)]
    sentences += [
        f"On “{row.test}” its error is {cell_text(row.error)}, where {row.best_predictor} "
        f"{_has(row.best_error, row.best_relative)}."
        for row in behind[:_LISTED].itertuples()
    ]
    yield " ".join(sentences)
    own = results.summary[results.summary["predictor"] == name]
    is_poor = own["relative"] > PARTLY
    poor = own[is_poor & ~own["test"].isin(behind["test"])].drop_duplicates("test")
    if len(poor) and not is_poor.iloc[0]:
        tests = poor.sort_values("relative", ascending=False)["test"].tolist()
        yield (
            f"{subject} does poorly on {_first_of(tests)}, with over half the error of "
            f"{results.task.objective.trivial_name}, but no baseline does clearly better there."
        )
