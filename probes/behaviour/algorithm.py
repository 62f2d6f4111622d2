"""Which classical estimator does the model behave like?"""

from collections.abc import Sequence

import pandas as pd
import torch
from einops import rearrange

from mechicl.evaluation import Test
from mechicl.evaluation.estimates import Estimate, RunningMean
from mechicl.evaluation.predictors import PredictorLike
from mechicl.evaluation.suites import build_tests, key_tests
from mechicl.hooks import measurement
from mechicl.predictor import Predictor
from mechicl.probes.behaviour.comparison import (
    PROMPTS,
    fitted_clip,
    guess,
    open_rivals,
    ranking,
    ranking_findings,
    rankings,
    regression_task,
    relative_gap,
)
from mechicl.probes.registry import register
from mechicl.progress import Progress
from mechicl.seeding import Stream, generator
from mechicl.tasks import Prompts, Task
from mechicl.tasks.regression.baselines import class_estimators
from mechicl.tasks.regression.distributions import normal

# A nudge to the labels, relative to their size: well above float32's rounding, and still small.
NUDGE = 0.02
_RELATIVE_GAPS = (0.0, 2.0)
_GENERIC = (
    *("least-squares", "ridge:penalty=0.01", "ridge:penalty=0.1", "ridge", "ridge:penalty=10"),
    *("averaging", "nearest-neighbours:k=1", "nearest-neighbours", "zero"),
    *("kernel-smoothing:bandwidth=0.3", "kernel-smoothing"),
    *("steepest-descent:steps=1", "steepest-descent:steps=3", "newton:steps=3", "newton"),
)


def _gaps(
    subject: Predictor, rivals: list[Predictor], test: Test, prompts: int, seed: int
) -> Estimate:
    rng, gaps = generator(Stream.RESAMPLE, seed), RunningMean()
    for block in test.blocks(prompts, seed):
        size = block.ys.square().mean(1, keepdim=True).sqrt()
        nudge = NUDGE * size * normal(block.ys.shape, rng).sign()
        ys = torch.cat([block.ys, block.ys + nudge, block.ys - nudge])
        stacked = Prompts(block.xs.repeat(3, 1, 1), ys, ys)
        guesses = torch.stack([guess(each, stacked) for each in (subject, *rivals)])
        plain, up, down = rearrange(
            guesses, "predictor (labels batch) point -> labels predictor batch point", labels=3
        )
        # With few examples, least squares' sensitivity is unbounded and would swamp the rest.
        measures = plain[..., 1:], (up - down)[..., test.first :]
        gaps.add(torch.stack([relative_gap(m[1:], m[0]).T for m in measures], dim=-1))
    return gaps.result()


@register(
    draw=rankings, findings=ranking_findings, companions=["algorithm-steps", "class-preference"]
)
@measurement
def algorithm(
    subject: Predictor,
    *,
    candidates: Sequence[PredictorLike] = (),
    task: Task | None = None,
    prompts: int = PROMPTS,
    seed: int = 0,
) -> pd.DataFrame:
    """The estimators, and any more `candidates`, ranked by how closely they match the subject.

    The gap is the mean of two. One compares predictions. The other compares responses to a random
    nudge of all labels, which in expectation compares the sensitivities to each label.
    """
    task = regression_task(subject, task)
    names = dict.fromkeys([*_GENERIC, *task.baselines(), *class_estimators(task.base_function)])
    rivals = open_rivals([*names, *candidates], task)
    samples = [task.widened(factor).prompts(64, seed, Stream.REFERENCE) for factor in (1, 3, 10)]
    rivals |= fitted_clip(subject, task, samples)
    other_class = "linear" if task.base_function.kind == "quadratic" else "quadratic"
    tests = key_tests(task) + build_tests([other_class], task)
    tables = []
    with Progress("Comparing", len(tests)) as progress:
        for test in progress.over(tests):
            gaps = _gaps(subject, list(rivals.values()), test, prompts, seed).draws
            parts = {
                "prediction_gap": gaps[0, :, 0].numpy(),
                "sensitivity_gap": gaps[0, :, 1].numpy(),
            }
            tables.append(
                ranking(list(rivals), Estimate(gaps.mean(-1)), _RELATIVE_GAPS, **parts).assign(
                    test=test.name
                )
            )
    return pd.concat(tables, ignore_index=True)
