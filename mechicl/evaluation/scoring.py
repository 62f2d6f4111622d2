"""Errors of several predictors on the same prompts."""

from collections.abc import Callable, Iterator, Mapping
from typing import TypeAlias

import torch
from jaxtyping import Float
from torch import Tensor

from mechicl.errors import UserError
from mechicl.evaluation.estimates import Estimate, RunningMean
from mechicl.hardware import full_precision
from mechicl.predictor import Labels, Predictor, predict_queries
from mechicl.tasks import Prompts
from mechicl.tasks.shifts import Test

Panel: TypeAlias = Callable[[Prompts], Float[Tensor, "predictor batch point y_dim"]]


def errors_by_prompt(
    panel: Panel, test: Test, count: int, seed: int
) -> Iterator[Float[Tensor, "prompt predictor point"]]:
    """Normalised squared errors, a batch at a time. Prompts that share a function count as one."""
    for prompts in test.blocks(count, seed):
        with torch.no_grad(), full_precision():
            predicted = panel(prompts).cpu().double()
        errors = (predicted - prompts.targets).square().mean(-1)
        errors /= test.task.error_scale * test.label_scale**2
        yield errors.transpose(0, 1).unflatten(0, (-1, test.group)).mean(1)


def score(panel: Panel, test: Test, count: int, seed: int) -> Estimate:
    """Normalised squared error, as [predictor, context length]."""
    mean = RunningMean()
    for errors in errors_by_prompt(panel, test, count, seed):
        mean.add(errors)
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
        result = predict_queries(predictor, xs, ys, prompts.queries.clone())
    if result.shape != prompts.ys.shape:
        raise UserError(
            f"{name} must predict in the labels' shape, {list(prompts.ys.shape)}, "
            f"and it returned {list(result.shape)}."
        )
    if not result.isfinite().all():
        point = int((~result.isfinite()).nonzero()[0, 1])
        raise UserError(
            f"{name} gives a prediction that is not finite after {point} examples, on labels up "
            f"to {prompts.ys.abs().max():.3g} in size. It overflows or diverges there, so it "
            "has no score."
        )
    return result.detach().cpu().double()
