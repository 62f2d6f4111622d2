"""Result tables."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import torch

from mechicl.errors import UserError
from mechicl.estimators import Estimator
from mechicl.evaluation.bootstrap import Estimate
from mechicl.evaluation.condition import Test
from mechicl.evaluation.naim import NaimTest
from mechicl.evaluation.predictors import Predictors, baselines, estimator, open_all, reference_task
from mechicl.evaluation.scoring import panel_of, require_causal, score, summarise
from mechicl.evaluation.suites import PROFILE, build_tests, shares_labels
from mechicl.model import Transformer
from mechicl.progress import Progress
from mechicl.tasks import Task, named_task
from mechicl.tasks.task import MAX_POINTS

PROMPTS = 1280
# The error rate is empty unless least squares removes this share of the zero predictor's error.
_LEAST_GAIN = 0.1


@dataclass(frozen=True)
class Results:
    by_length: pd.DataFrame
    summary: pd.DataFrame
    predictors: Mapping[str, Any]
    task: Task
    options: Mapping[str, int]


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
    task = named_task(task) if isinstance(task, str) else task or reference_task(opened) or Task()
    if with_baselines:
        opened |= {name: name for name in baselines(task) if name not in opened}
    if not opened:
        raise UserError("Name at least one predictor.")
    asked = [suite] if isinstance(suite, str) else list(suite)
    longest = min(getattr(each, "max_points", MAX_POINTS) for each in opened.values())
    tests = build_tests([name for name in asked if isinstance(name, str)], task, longest)
    if task not in (Task(), reference_task(opened)) and any(isinstance(t, NaimTest) for t in tests):
        raise UserError("Naim et al.'s suites have fixed prompts, so their task cannot be changed.")
    tests = [_named_truly(test, opened) for test in tests]
    tests += [
        replace(test, columns={"suite": "custom"} | test.columns)
        for test in asked
        if isinstance(test, Test)
    ]
    opened = {n: estimator(p, task) if isinstance(p, str) else p for n, p in opened.items()}
    for name, predictor in opened.items():
        if isinstance(predictor, Transformer):
            predictor.require_room(max(test.task.points for test in tests))
        elif not isinstance(predictor, Estimator):
            require_causal(name, predictor, tests[0])

    by_length, summary = [], []
    with Progress("Evaluating", len(tests)) as progress:
        for test in progress.over(tests):
            references = {
                "zero ": estimator("zero", task),
                "fit ": estimator("least-squares", task),
            }
            errors = score(panel_of(opened | references), test, prompts, seed)
            lengths = np.arange(test.task.points)
            by_length.append(_rows(errors, test, opened, {"k": lengths}, lengths))
            window = {"k_from": [test.first], "k_to": lengths[-1:]}
            summary.append(
                _rows(summarise(errors, test)[:, None], test, opened, window, lengths[-1:])
            )
    return Results(
        _tidy(by_length, opened),
        _tidy(summary, opened),
        opened,
        task,
        {"prompts": prompts, "seed": seed},
    )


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


def _rows(
    errors: Estimate, test: Test, predictors: Mapping[str, Any], axis: dict[str, Any], last: Any
) -> pd.DataFrame:
    """`errors` ends with the zero predictor's and least squares', which set the error rate."""
    zero, gap = errors.draws[0, -2], errors.draws[:, -2] - errors.draws[:, -1]
    gap = gap.where(gap[0] > _LEAST_GAIN * zero, torch.nan)
    tables = []
    for index, (name, predictor) in enumerate(predictors.items()):
        origin = getattr(predictor, "origin", None)
        columns = test.columns | {"test": test.name, "predictor": name} | axis
        columns |= errors[index].columns("error")
        columns["relative"] = (errors.draws[0, index] / zero).numpy()
        rate = Estimate(errors.draws[:, index] / gap)
        columns |= rate.columns("error_rate", "rate_")
        columns["untrained"] = last >= (origin.trained_points if origin else np.inf)
        tables.append(pd.DataFrame(columns))
    return pd.concat(tables)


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
