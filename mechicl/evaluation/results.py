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
from mechicl.evaluation.predictors import Predictors, baselines, estimator, open_all, reference_task
from mechicl.evaluation.scoring import panel_of, require_causal, score, summarise
from mechicl.evaluation.suites import PROFILE, build_tests
from mechicl.model import Transformer
from mechicl.progress import Progress
from mechicl.tasks import Task, named_task
from mechicl.tasks.task import MAX_POINTS

PROMPTS = 1280


@dataclass(frozen=True)
class Results:
    by_length: pd.DataFrame
    summary: pd.DataFrame
    predictors: Mapping[str, Any]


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
    return Results(_tidy(by_length, opened), _tidy(summary, opened), opened)


def _rows(
    errors: Estimate, test: Test, predictors: Mapping[str, Any], axis: dict[str, Any], last: Any
) -> pd.DataFrame:
    """`errors` ends with the zero predictor's and least squares', which set the error rate."""
    gap = (errors.draws[:, -2] - errors.draws[:, -1]).abs()
    tables = []
    for index, (name, predictor) in enumerate(predictors.items()):
        origin = getattr(predictor, "origin", None)
        columns = test.columns | {"test": test.name, "predictor": name} | axis
        columns |= errors[index].columns("error")
        rate = Estimate(errors.draws[:, index] / gap.where(gap > 0, torch.nan))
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
