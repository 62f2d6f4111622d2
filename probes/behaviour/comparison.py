"""Ranking candidate explanations of a predictor, and saying when they cannot be told apart."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import pandas as pd
import plotly.graph_objects as go
import torch
from torch import Tensor

from mechicl.errors import NotApplicable
from mechicl.evaluation import Test
from mechicl.evaluation.causality import require_causal
from mechicl.evaluation.estimates import Estimate
from mechicl.evaluation.intervals import POSITIVE, Range
from mechicl.evaluation.predictors import (
    PredictorLike,
    estimator,
    fair_test,
    name_of,
    open_all,
    task_of,
)
from mechicl.evaluation.scoring import predictions
from mechicl.predictor import Predictor
from mechicl.probes.wording import listed
from mechicl.report.figures import dots
from mechicl.table_text import cell_text
from mechicl.tasks import (
    Prompts,
    Regression,
    SquaredError,
    Task,
)
from mechicl.tasks.regression.task import as_regression

# Differences under this are rounding, whatever their interval says.
NEGLIGIBLE = 1e-8
# A gap is about 1 between unrelated predictors. Over this, even the closest explains little.
FAR = 0.2
PROMPTS = 128
_DRAWN = 8
_SAME_RATE = 0.05
_FITTED = r"(?<=:bound)=.*|(?<=:rate)=.*|, bank [^)]*"
RANKING_READING = (
    f"Each panel is one test, with its {_DRAWN} closest candidates, or all if there are fewer. A "
    "bar is a 95% interval."
)
RANKING_COLUMNS = {
    "test": "test",
    "candidate": "candidate",
    "gap": "gap",
    "tied": "closest, or tied with it",
}


def scalar_task(subject: Predictor, task: Task | None) -> Task:
    """The task to compare on: the one given, else the subject's training task, else lines.

    Every probe of a Predictor starts here, so this is where one that looks ahead is refused.
    """
    task = task or task_of(subject) or Task()
    has_words = isinstance(task, Regression) and task.has_word_labels
    if has_words or task.y_dim != 1:
        raise NotApplicable("This probe needs a task with scalar labels.")
    if not isinstance(task.objective, SquaredError):
        raise NotApplicable(f"This probe needs squared error, and not {task.objective.name}.")
    if task.points < 6:
        raise NotApplicable("This probe needs prompts of at least 6 points.")
    require_causal(name_of(subject), subject, task)
    return task


def regression_task(subject: Predictor, task: Task | None) -> Regression:
    """As `scalar_task`, for a probe that draws or changes the task's functions."""
    return as_regression(scalar_task(subject, task), "This probe")


def late_points(subject: Predictor, task: Task) -> slice:
    """The later half of a prompt, or its last point if the subject was trained on that alone."""
    return slice(fair_test(Test("", task), {name_of(subject): subject}).first, None)


def guess(predictor: Predictor, prompts: Prompts) -> Tensor:
    """Scalar predictions as [batch, point]."""
    return predictions(name_of(predictor), predictor, replace(prompts, queries=None))[..., 0]


def _later_guesses(
    subject: Predictor, name: str, task: Task, samples: Sequence[Prompts]
) -> tuple[Tensor, Tensor]:
    """The subject's predictions late in each prompt, and the named estimator's."""
    later = late_points(subject, task)
    theirs, named = (
        torch.cat([guess(each, prompts)[:, later] for prompts in samples])
        for each in (subject, estimator(name, task))
    )
    return theirs, named


def fitted_step(subject: Predictor, task: Task, sample: Prompts) -> dict[str, Predictor]:
    """By name: one step of gradient descent at the rate that best fits the subject on `sample`.

    There is none if plain averaging, whose rate is 1, is as good.
    """
    theirs, plain = _later_guesses(subject, "averaging", task, [sample])
    rate = float((theirs * plain).sum() / plain.square().sum())
    if not rate > 0 or abs(rate - 1) < _SAME_RATE:
        return {}
    name = f"averaging:rate={rate:.3g}"
    return {name: estimator(name, task)}


def fitted_clip(subject: Predictor, task: Task, samples: Sequence[Prompts]) -> dict[str, Predictor]:
    """By name: least squares, clipped at the bound that best fits the subject on `samples`."""
    theirs, exact = _later_guesses(subject, "least-squares", task, samples)
    bounds = exact.abs().max() * torch.logspace(1, -3, 401, dtype=torch.float64)
    gaps = torch.stack([(exact.clamp(-bound, bound) - theirs).square().mean() for bound in bounds])
    bound = float(f"{bounds[gaps.argmin()]:.3g}")
    name = f"clipped-least-squares:bound={bound:g}"
    return {name: estimator(name, task)}


def ranking(
    names: Sequence[str], gaps: Estimate, within: Range = POSITIVE, **columns: object
) -> pd.DataFrame:
    """Closest first. `tied` marks the closest, and those whose excess over it may be 0."""
    point = gaps.draws[0].nan_to_num(torch.inf)
    best = int((point <= point.min() + NEGLIGIBLE).byte().argmax())
    excess = Estimate(gaps.draws - gaps.draws[:, best, None]).columns("excess")
    table = pd.DataFrame({"candidate": names} | gaps.columns("gap", within=within) | columns)
    # The paired interval may be open, which alone would tie even an unrelated candidate.
    overlaps = table["low"] <= table["high"][best] + NEGLIGIBLE
    table["tied"] = (excess["low"] <= NEGLIGIBLE) & overlaps
    order = sorted(range(len(names)), key=lambda index: (index != best, point[index]))
    return table.iloc[order].assign(rank=range(1, len(names) + 1))


def ranking_findings(table: pd.DataFrame) -> Iterator[str]:
    for test, rows in table.groupby("test", sort=False):
        best, tied = rows.iloc[0], rows["candidate"][rows["tied"]].tolist()[1:]
        doubt = f" The data cannot tell it apart from {listed(tied)}." if tied else ""
        far = " No candidate is close." if best["gap"] > FAR else ""
        gap = cell_text(best["gap"])
        yield f"On “{test}”, the closest is {best['candidate']} (gap {gap}).{doubt}{far}"


def open_rivals(candidates: Sequence[PredictorLike], task: Task) -> dict[str, Predictor]:
    opened = {
        name: estimator(each, task) if isinstance(each, str) else each
        for name, each in open_all(candidates).items()
    }
    for name, each in opened.items():
        require_causal(name, each, task)
    return opened


def relative_gap(first: Tensor, second: Tensor) -> Tensor:
    """For each prompt: 0 if the two are equal, and about 1 if they are unrelated."""
    return (first - second).square().sum(-1) / (first**2 + second**2).sum(-1).clamp(min=1e-30)


def candidate_lines(table: pd.DataFrame) -> pd.Series:
    """A candidate that is fitted to each snapshot anew is still one line over training."""
    return table["candidate"].str.replace(_FITTED, "", regex=True) + " on “" + table["test"] + "”"


def rankings(table: pd.DataFrame) -> list[go.Figure]:
    return dots(table[table["rank"] <= _DRAWN], "candidate", "gap", facet="test", log=True)
