"""Result tables."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from math import ceil
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from mechicl.errors import UserError
from mechicl.estimators import Estimator
from mechicl.evaluation.causality import require_causal
from mechicl.evaluation.estimates import GROUPS, Estimate, RunningMean
from mechicl.evaluation.intervals import POSITIVE, median_interval
from mechicl.evaluation.predictors import Predictors, estimator, open_all, reference_task
from mechicl.evaluation.scoring import errors_by_prompt, predictions
from mechicl.evaluation.suites import PROFILE, build_tests
from mechicl.model import Transformer
from mechicl.predictor import Predictor
from mechicl.progress import Progress
from mechicl.tasks import Prompts, Task, named_task
from mechicl.tasks.regression.naim import NaimTest
from mechicl.tasks.regression.suites import shares_labels
from mechicl.tasks.shifts import Test
from mechicl.tasks.task import MAX_POINTS

PROMPTS = 1280
# The error rate is empty unless least squares removes this share of the zero predictor's error.
_LEAST_GAIN = 0.1
# An error under this share of the zero predictor's is rounding, whose tail does not matter.
ROUNDING = 1e-9
# Medians need each prompt's errors, so they use only as many prompts as have this many points.
_MEDIAN_POINTS = 2**22
_CUSTOM = "custom"


@dataclass(frozen=True)
class Results:
    """`estimators` are those that were named, as they were set up for the tests."""

    by_length: pd.DataFrame
    summary: pd.DataFrame
    predictors: Mapping[str, Any]
    task: Task
    options: Mapping[str, int]
    estimators: Mapping[str, Estimator] = field(default_factory=dict)


def evaluate(
    predictors: Predictors,
    suite: str | Sequence[str | Test] = PROFILE,
    *,
    by_length: bool = True,
    **options: Any,
) -> pd.DataFrame:
    """Errors on identical prompts: a row for each context length, or one for each test.

    The options are those of `measure`, which returns both tables at once.
    """
    results = measure(predictors, suite, **options)
    return results.by_length if by_length else results.summary


def measure(
    predictors: Predictors,
    suite: str | Sequence[str | Test] = PROFILE,
    *,
    task: Task | str | None = None,
    prompts: int = PROMPTS,
    seed: int = 0,
    with_baselines: bool = False,
    device: torch.device | str = "cpu",
) -> Results:
    """Suites shift `task`, which is by default the first model's training task, or else lines."""
    opened = open_all(predictors, device)
    given, trained = named_task(task) if isinstance(task, str) else task, reference_task(opened)
    asked = [suite] if isinstance(suite, str | Test) else list(suite)
    if not asked:
        raise UserError("Name at least one suite or test.")
    own_task = asked[0].task if all(isinstance(each, Test) for each in asked) else Task()  # type: ignore[union-attr]
    task = given or trained or own_task
    if with_baselines:
        opened |= {name: name for name in task.baselines() if name not in opened}
    if not opened:
        raise UserError("Name at least one predictor.")
    tests = _tests(asked, task, opened)
    _require_fit(opened, tests)

    def set_up(name: str, test: Test) -> Estimator:
        is_apart = test.columns["suite"] == _CUSTOM and given is None
        home = test.task if is_apart else task
        return estimator(name, home, tested=test.task, trained=trained if is_apart else None)

    names = {label: name for label, name in opened.items() if isinstance(name, str)}
    named = [{label: set_up(name, test) for label, name in names.items()} for test in tests]
    tables = []
    with Progress("Evaluating", len(tests)) as progress:
        for test, estimators in progress.over(zip(tests, named, strict=True)):
            references = [set_up("zero", test), set_up("least-squares", test)]
            tables.append(_tables(test, opened | estimators, references, prompts, seed))
    by_length, summary = (_tidy(list(each), opened) for each in zip(*tables, strict=True))
    options = {"prompts": prompts, "seed": seed}
    return Results(by_length, summary, opened | named[0], task, options, _distinct(named, tests))


def _tests(asked: Sequence[str | Test], task: Task, predictors: Mapping[str, Any]) -> list[Test]:
    longest = min(getattr(each, "max_points", MAX_POINTS) for each in predictors.values())
    tests = build_tests([name for name in asked if isinstance(name, str)], task, longest)
    is_changed = task not in (Task(), reference_task(predictors))
    if is_changed and any(isinstance(test, NaimTest) for test in tests):
        raise UserError("Naim et al.'s suites have fixed prompts, so their task cannot be changed.")
    tests = [_named_truly(test, predictors) for test in tests]
    for test in asked:
        if isinstance(test, Test):
            own = replace(test, columns={"suite": _CUSTOM} | test.columns)
            if own not in tests:
                tests.append(own)
    for (_, name), count in Counter((test.columns["suite"], test.name) for test in tests).items():
        if count > 1:
            raise UserError(f"{count} different tests are named {name!r}. Give each its own name.")
    return tests


def _require_fit(predictors: Mapping[str, Any], tests: Sequence[Test]) -> None:
    # A predictor may take another route for each shape of prompt, and for separate queries.
    routes = {(t.task.dim, t.task.y_dim, t.task.query == "next"): t.task for t in reversed(tests)}
    for name, predictor in predictors.items():
        if isinstance(predictor, Transformer):
            predictor.require_room(max(test.task.points for test in tests))
        for task in routes.values():
            is_name = isinstance(predictor, str)
            require_causal(name, estimator(predictor, task) if is_name else predictor, task)


def _distinct(
    named: Sequence[Mapping[str, Estimator]], tests: Sequence[Test]
) -> dict[str, Estimator]:
    """Each estimator as on the first test, and again wherever a test set it up differently."""
    distinct = dict(named[0])
    for test, estimators in zip(tests, named, strict=True):
        changed = {name: each for name, each in estimators.items() if each != named[0][name]}
        distinct |= {f"{name} on {test.name}": each for name, each in changed.items()}
    return distinct


def _named_truly(test: Test, predictors: Mapping[str, Any]) -> Test:
    """Suites are built around one task, which not every model need have been trained on."""
    trained = {n: p.task for n, p in predictors.items() if getattr(p, "origin", None)}
    if test.columns["suite"] == "in-distribution":
        if others := [
            n for n, task in trained.items() if task.replace(points=test.task.points) != test.task
        ]:
            return replace(
                test, name=f"{test.task.describe()} (not the task of {', '.join(others)})"
            )
    elif test.columns["suite"] == "unseen-labels" and (
        others := [n for n, task in trained.items() if shares_labels(task, test.task)]
    ):
        return replace(test, name=f"{test.name} (seen by {', '.join(others)})")
    return test


def _tables(
    test: Test,
    predictors: Mapping[str, Predictor],
    references: Sequence[Estimator],
    count: int,
    seed: int,
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """One test's rows by length, and its summary. `references` are zero and least squares."""
    everyone = [*predictors.items(), *((each.kind, each) for each in references)]

    def panel(prompts: Prompts) -> Tensor:
        return torch.stack([predictions(name, each, prompts) for name, each in everyone])

    mean, kept = RunningMean(), []
    for errors in errors_by_prompt(panel, test, count, seed):
        # The summary rides along as one more context length.
        errors = torch.cat([errors, errors[..., test.first :].mean(-1, keepdim=True)], dim=-1)
        if mean.count < max(GROUPS, _MEDIAN_POINTS // test.task.points):
            kept.append(errors[:, : len(predictors)])
        mean.add(errors)
    measures = _measures(mean.result(), torch.cat(kept))
    points, by_length, summary = test.task.points, [], []
    for index, (name, predictor) in enumerate(predictors.items()):
        names = test.columns | {"test": test.name, "predictor": name}
        own = {key: values[index] for key, values in measures.items()}
        own["untrained"] = _untrained(predictor, test.task)
        by_length.append(names | {"k": np.arange(points)} | {k: v[:-1] for k, v in own.items()})
        window = {"k_from": test.first, "k_to": points - 1}
        summary.append(names | window | {key: values[-1] for key, values in own.items()})
    return pd.concat(map(pd.DataFrame, by_length)), pd.DataFrame(summary)


def _measures(
    errors: Estimate, by_prompt: Float[Tensor, "prompt predictor length"]
) -> dict[str, np.ndarray]:
    """Columns as [predictor, length]. `errors` ends with the two references'."""
    own, zero, fit = errors.draws[:, :-2], errors.draws[:, -2:-1], errors.draws[:, -1:]
    gain = (zero - fit).where(zero[0] - fit[0] > _LEAST_GAIN * zero[0], torch.nan)
    medians = median_interval(by_prompt.flatten(1), POSITIVE)
    columns = Estimate(own).columns("error", within=POSITIVE)
    columns |= dict(zip(("median", "median_low", "median_high"), medians, strict=True))
    worst = by_prompt.topk(ceil(len(by_prompt) / 100), dim=0).values
    columns["worst_share"] = worst.sum(0) / by_prompt.sum(0)
    columns["relative"] = own[0] / zero[0]
    columns |= Estimate(own / gain).columns("error_rate", "rate_", POSITIVE)
    columns = {key: np.asarray(values).reshape(own.shape[1:]) for key, values in columns.items()}
    rounding = columns["relative"] < ROUNDING
    for key, ceiling in (("high", zero[0]), ("rate_high", zero[0] / gain[0])):
        capped = np.minimum(columns[key], ROUNDING * ceiling.numpy())
        columns[key] = np.where(rounding, capped, columns[key])
    return columns


def _untrained(predictor: Predictor, task: Task) -> np.ndarray:
    """At each context length, and then for the summary."""
    origin = getattr(predictor, "origin", None)
    lengths = [*range(1, task.points + 1), task.points]
    return np.array([bool(origin and origin.untrained(task, points)) for points in lengths])


def _tidy(tables: list[pd.DataFrame], predictors: Mapping[str, Any]) -> pd.DataFrame:
    table = pd.concat(tables, ignore_index=True)
    origins = {name: p.origin for name, p in predictors.items() if isinstance(p, Transformer)}
    # One name for each seed, so that a run given twice does not count as two.
    distinct = {(origin.family, origin.seed): name for name, origin in origins.items() if origin}
    families = {name: family for (family, _), name in distinct.items()}
    if len(set(families.values())) < len(families):
        keys = [table["predictor"].map(families), "suite", "test", "k" if "k" in table else "k_to"]
        errors = table.groupby(keys)["error"]
        table["seeds"] = errors.transform("size")
        table["seed_mean"] = errors.transform("mean")
        table["seed_std"] = errors.transform("std")
    return table
