"""Which classical estimator a model behaves like."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from mechicl.errors import NotApplicable
from mechicl.estimators import Newton, SteepestDescent
from mechicl.evaluation import Test
from mechicl.evaluation.causality import require_causal
from mechicl.evaluation.estimates import Estimate, RunningMean
from mechicl.evaluation.intervals import POSITIVE
from mechicl.evaluation.predictors import PredictorLike, estimator, open_all
from mechicl.evaluation.suites import build_tests, key_tests
from mechicl.hooks import batches, measurement
from mechicl.model import Transformer
from mechicl.predictor import Predictor
from mechicl.probes.comparison import fitted_clip, guess, ranking, scalar_task
from mechicl.probes.residual import LinearFit, streams
from mechicl.progress import Progress
from mechicl.seeding import Stream, generator
from mechicl.tasks import (
    Affine,
    FeatureLinear,
    FunctionClass,
    GaussianMixture,
    Linear,
    Mixture,
    Prompts,
    ReluNet,
    SigmoidNet,
    Sparse,
    Task,
    Tree,
)
from mechicl.tasks.regression.distributions import normal
from mechicl.values import naming

PROMPTS = 128
# A nudge to the labels, relative to their size: well above float32's rounding, and still small.
NUDGE = 0.02
_RELATIVE_GAPS = (0.0, 2.0)
_GENERIC = (
    *("least-squares", "ridge:penalty=0.01", "ridge:penalty=0.1", "ridge", "ridge:penalty=10"),
    *("averaging", "nearest-neighbours:k=1", "nearest-neighbours", "zero"),
    *("kernel-smoothing:bandwidth=0.3", "kernel-smoothing"),
    *("steepest-descent:steps=1", "steepest-descent:steps=3", "newton:steps=3", "newton"),
)
_SOLVERS = {
    "gradient descent": (SteepestDescent, [2**n for n in range(8)]),
    "Newton": (Newton, list(range(21))),
}


def _opened(candidates: Sequence[PredictorLike], task: Task) -> dict[str, Predictor]:
    opened = {
        name: estimator(each, task) if isinstance(each, str) else each
        for name, each in open_all(candidates).items()
    }
    for name, each in opened.items():
        require_causal(name, each, task)
    return opened


def _class_estimators(function: FunctionClass) -> list[str]:
    """The estimators made for a class, the most exact first."""
    if isinstance(function, Mixture):
        return [name for member in function.of for name in _class_estimators(member)]
    if isinstance(function, Tree):
        return [f"decision-tree:depth={function.depth}"]
    names = ["lasso"] * isinstance(function, Sparse)
    if isinstance(function, FeatureLinear) and not isinstance(function, Linear | Affine):
        names.append(naming("least-squares", features=function))
    elif isinstance(function, FeatureLinear):
        names.append("least-squares")
    if isinstance(function, FeatureLinear | ReluNet | SigmoidNet) and not isinstance(
        function, GaussianMixture
    ):
        names.append(naming("gradient-descent", function=function))
    return names


def _relative_gap(first: Tensor, second: Tensor) -> Tensor:
    """For each prompt: 0 if the two are equal, and about 1 if they are unrelated."""
    return (first - second).square().sum(-1) / (first**2 + second**2).sum(-1).clamp(min=1e-30)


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
    task = scalar_task(subject, task)
    names = dict.fromkeys([*_GENERIC, *task.baselines(), *_class_estimators(task.base_function)])
    rivals = _opened([*names, *candidates], task)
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


def _gaps(
    subject: Predictor, rivals: list[Predictor], test: Test, prompts: int, seed: int
) -> Estimate:
    rng, gaps = generator(Stream.RESAMPLE, seed), RunningMean()
    for block in test.blocks(prompts, seed):
        size = block.ys.square().mean(1, keepdim=True).sqrt()
        nudge = NUDGE * size * normal(block.ys.shape, rng).sign()
        ys = torch.cat([block.ys, block.ys + nudge, block.ys - nudge])
        stacked = Prompts(block.xs.repeat(3, 1, 1), ys, ys)
        plain, up, down = torch.stack([guess(each, stacked) for each in (subject, *rivals)]).chunk(
            3, dim=1
        )
        # With few examples, least squares' sensitivity is unbounded and would swamp the rest.
        measures = plain[..., 1:], (up - down)[..., test.first :]
        gaps.add(torch.stack([_relative_gap(m[1:], m[0]).T for m in measures], dim=-1))
    return gaps.result()


@measurement
def algorithm_steps(model: Transformer, *, prompts: int = PROMPTS, seed: int = 0) -> pd.DataFrame:
    """The steps of gradient descent, and of Newton's method, that each layer's read-out matches.

    As in Fu et al., the read-out is a linear map fitted to the labels, here on other prompts.
    """
    task, fit = scalar_task(model, None), LinearFit()
    function = task.base_function
    if not isinstance(function, FeatureLinear):
        raise NotApplicable(f"These solvers cannot fit {function.kind}, which has no feature map.")

    def features(tokens: Tensor) -> Tensor:
        residuals, scale = streams(model, tokens)
        normed = torch.nn.functional.layer_norm(residuals, residuals.shape[-1:])
        return (normed * scale)[:, :, 1:].flatten(1, 2)

    for drawn, tokens in batches(model, 512, seed, stream=Stream.REFERENCE):
        fit.add(features(tokens), drawn.ys[:, 1:].flatten(0, 1))
    solvers = [
        (name, n, kind(features=function, steps=n))
        for name, (kind, ns) in _SOLVERS.items()
        for n in ns
    ]
    gaps = RunningMean()
    for drawn, tokens in batches(model, prompts, seed):
        read = fit(features(tokens)).reshape(-1, 1, len(tokens), task.points - 1)
        solved = torch.stack([guess(solver, drawn)[:, 1:] for _, _, solver in solvers])
        gaps.add(_relative_gap(read, solved).permute(2, 0, 1))
    result, rows = gaps.result(), []
    for blocks, name in ((b, name) for b in range(1, model.cfg.n_layers + 1) for name in _SOLVERS):
        own = [index for index, solver in enumerate(solvers) if solver[0] == name]
        table = ranking([str(solvers[index][1]) for index in own], result[blocks][own])
        tied, best = table["candidate"][table["tied"]].astype(int), table.iloc[0]
        row = {"blocks": blocks, "method": name, "steps": int(best["candidate"])}
        rows.append(
            row
            | {
                "tied_from": tied.min(),
                "tied_to": tied.max(),
                "gap": best["gap"],
                "at_limit": tied.max() == _SOLVERS[name][1][-1],
            }
        )
    return pd.DataFrame(rows)


@measurement
def class_preference(
    subject: Predictor,
    *,
    rivals: Sequence[PredictorLike] = (),
    tests: Sequence[str] = (
        "linear",
        "quadratic",
        "square-root",
        "cubic",
        "linear-quadratic",
        "sigmoid-net",
    ),
    task: Task | None = None,
    prompts: int = 64,
    seed: int = 0,
) -> pd.DataFrame:
    """Which single-class rival a model trained on a mixture follows, by context length.

    `rivals` are best runs trained on one class each. By default they are the classes' estimators.
    `gap` is the squared difference from the subject and `error` the rival's own, both normalised.
    """
    task = scalar_task(subject, task)
    if rivals:
        opened = _opened(rivals, task)
    elif isinstance(task.function, Mixture):
        members = {each.kind: _class_estimators(each) for each in task.function.of}
        if not all(members.values()):
            raise NotApplicable("A class of this mixture has no estimator. Name the rivals.")
        opened = {kind: estimator(names[0], task) for kind, names in members.items()}
    else:
        raise NotApplicable("This probe needs a model trained on a mixture, or named rivals.")
    tables = []
    for test in build_tests(tests, task):
        means = RunningMean()
        for block in test.blocks(prompts, seed):
            theirs = torch.stack([guess(rival, block) for rival in opened.values()], dim=1)
            against = torch.stack([guess(subject, block), block.ys[..., 0]], dim=1)
            means.add((theirs[:, :, None] - against[:, None]).square() / test.task.error_scale)
        result = means.result()
        late = Estimate(result.draws[:, :, 0, int(0.75 * task.points) :].mean(-1))
        closest = ranking(list(opened), late).set_index("candidate")["tied"]
        for index, name in enumerate(opened):
            columns = {"test": test.name, "rival": name, "k": np.arange(task.points)}
            errors = {"error": result.draws[0, index, 1].numpy(), "closest_late": closest[name]}
            tables.append(
                pd.DataFrame(columns | result[index, 0].columns("gap", within=POSITIVE) | errors)
            )
    return pd.concat(tables, ignore_index=True)


def preference_summary(table: pd.DataFrame) -> pd.DataFrame:
    """For each test, over the last quarter of the prompt: the closest rivals, and the best one."""
    rows = []
    for test, late in table[table["k"] >= int(0.75 * (table["k"].max() + 1))].groupby(
        "test", sort=False
    ):
        closest = " or ".join(late.loc[late["closest_late"], "rival"].unique())
        rows.append((test, closest, late.groupby("rival")["error"].mean().idxmin()))
    return pd.DataFrame(rows, columns=["test", "closest", "lowest_error"])
