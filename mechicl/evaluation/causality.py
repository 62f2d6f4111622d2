"""Refusing a predictor that reads the label which it is to predict, or anything after it."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from mechicl.errors import UserError
from mechicl.evaluation.scoring import predictions
from mechicl.model import Model
from mechicl.predictor import Predictor
from mechicl.seeding import Stream
from mechicl.tasks import Prompts, SquaredError, Task

_FEWEST_PROMPTS, _MOST_PROMPTS = 32, 128
# A move counts if it is this many times that between two calls, and this share of the labels' size.
_ABOVE_NOISE, _ROUNDING = 4, 1e-3


def require_causal(name: str, predictor: Predictor, source: Task | Prompts) -> None:
    """Try the predictor on prompts of a task, or on copies of the first of some prompts.

    mechicl's own classes are held to the rule by its tests, and are not tried again.
    """
    wraps_users_code = isinstance(predictor, Model) and predictor.has_users_code
    if type(predictor).__module__.startswith("mechicl.") and not wraps_users_code:
        return
    points = source.points if isinstance(source, Task) else source.xs.shape[1]
    count = min(max(points, _FEWEST_PROMPTS), _MOST_PROMPTS)
    if isinstance(source, Task):
        drawn, other = (source.prompts(count, seed, Stream.REFERENCE) for seed in (0, 1))
        objective = source.objective
    else:
        xs, ys = (values[:1].repeat(count, 1, 1) for values in (source.xs, source.ys))
        drawn, other = Prompts(xs, ys, ys), Prompts(1.5 * xs, 2 * ys, ys)
        objective = SquaredError()
    if _looks_ahead(partial(predictions, name, predictor, objective=objective), drawn, other):
        raise UserError(
            f"{name} looks ahead: its prediction i changes with label i, or with a later pair."
        )


@torch.no_grad()
def _looks_ahead(predict: Callable[[Prompts], Tensor], drawn: Prompts, other: Prompts) -> bool:
    """Each prompt is cut at another point, and what follows is swapped for the other's."""
    count, length = drawn.xs.shape[:2]
    cuts, points = torch.linspace(0, length - 1, count).round()[:, None], torch.arange(length)
    size, labels = torch.tensor(1.0), other.ys
    if labels.is_floating_point():
        size = drawn.ys.square().mean().sqrt()
        labels = labels + size  # which moves those that all prompts share, as in a pool of one
    swapped = replace(drawn, xs=drawn.xs.clone(), ys=drawn.ys.clone())
    swapped.xs[points > cuts] = other.xs[points > cuts]
    swapped.ys[points >= cuts] = labels[points >= cuts]
    # A symbol may be ruled out with a log-probability of minus infinity.
    first, again, after = (predict(each).clamp(min=-1e30) for each in (drawn, drawn, swapped))
    # A predictor may be random, or round differently at each call.
    noise, moved = (again - first).abs(), (after - first).abs()
    return any(
        summary(moved[chosen]) > _ABOVE_NOISE * summary(noise[chosen]) + _ROUNDING * size
        for chosen, summary in ((points <= cuts, torch.max), (points == cuts, torch.mean))
    )
