"""Errors of several predictors on the same prompts."""

import warnings
from collections.abc import Callable, Mapping
from typing import TypeAlias

import torch
from jaxtyping import Float
from torch import Tensor

from mechicl.errors import UserError
from mechicl.evaluation.bootstrap import Estimate, RunningMean
from mechicl.evaluation.condition import Test
from mechicl.hardware import full_precision
from mechicl.predictor import Labels, Predictor, predict_queries
from mechicl.tasks import Prompts

Panel: TypeAlias = Callable[[Prompts], Float[Tensor, "predictor batch point y_dim"]]


@torch.no_grad()
@full_precision()
def score(panel: Panel, test: Test, count: int, seed: int) -> Estimate:
    """Normalised squared error, as [predictor, context length]."""
    mean = RunningMean()
    for prompts in test.blocks(count, seed):
        errors = (panel(prompts).cpu().double() - prompts.targets).square().mean(-1)
        errors /= test.task.error_scale * test.label_scale**2
        mean.add(errors.transpose(0, 1).unflatten(0, (-1, test.group)).mean(1))
    return mean.result()


def summarise(errors: Estimate, test: Test) -> Estimate:
    return Estimate(errors.draws[..., test.first :].mean(-1))


def panel_of(predictors: Mapping[str, Predictor]) -> Panel:
    return lambda prompts: torch.stack([predictions(*item, prompts) for item in predictors.items()])


def predictions(name: str, predictor: Predictor, prompts: Prompts) -> Labels:
    # Copies, so that a predictor which works in place cannot change the others' prompts.
    xs, ys = prompts.xs.clone(), prompts.ys.clone()
    if prompts.queries is None:
        result = torch.as_tensor(predictor.predict(xs, ys))
    else:
        result = predict_queries(predictor, xs, ys, prompts.queries)
    if result.shape != prompts.ys.shape:
        raise UserError(
            f"{name} must predict in the labels' shape, {list(prompts.ys.shape)}, "
            f"and it returned {list(result.shape)}."
        )
    if not result.isfinite().all():
        warnings.warn(
            f"{name} overflows on some prompts, which leaves results empty.", stacklevel=1
        )
    return result.cpu().double()


def require_causal(name: str, predictor: Predictor, test: Test) -> None:
    """Refuse a deterministic predictor that reads the label which it is to predict, or later."""
    drawn = test.task.prompts(4)
    xs, ys, k = drawn.xs, drawn.ys, test.task.points // 2
    altered = torch.cat([ys[:, :k], 1 - 2 * ys[:, k:]], dim=1)
    first, again, after = (
        predictions(name, predictor, Prompts(xs, labels, labels))[:, : k + 1]
        for labels in (ys, ys, altered)
    )
    if first.equal(again) and not after.allclose(first, rtol=1e-3, atol=1e-3):
        raise UserError(
            f"{name} looks ahead: its prediction i changes with label i or a later one."
        )
