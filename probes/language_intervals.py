"""Intervals for accuracies, which are shares of a few prompts and often lie at 0 or 1."""

from typing import Any

import numpy as np
from jaxtyping import Float
from torch import Tensor

from mechicl.evaluation.bootstrap import Estimate, mean_of

_Z = 1.96


def share_columns(shares: Estimate, trials: int, name: str, prefix: str = "") -> dict[str, Any]:
    """A share of `trials` answers, with an interval that is no narrower than Wilson's.

    Resampling prompts allows for answers that hang together. But it cannot find a success where
    none was seen, and alone it would give 0 of 16 the interval [0, 0].
    """
    share, low, high = shares.columns(name, prefix).values()
    weight = _Z**2 / trials
    centre = (share + weight / 2) / (1 + weight)
    reach = np.sqrt(weight * share * (1 - share) + weight**2 / 4) / (1 + weight)
    low, high = np.minimum(low, centre - reach), np.maximum(high, centre + reach)
    return {name: share, f"{prefix}low": low.clip(0, share), f"{prefix}high": high.clip(share, 1)}


def difference_columns(
    changes: Float[Tensor, "prompt answer *row"], name: str, prefix: str = ""
) -> dict[str, Any]:
    """The mean of paired differences between answers. It allows for a difference not yet seen."""
    change, low, high = mean_of(changes.mean(1)).columns(name, prefix).values()
    unseen = _Z**2 / (changes.shape[0] * changes.shape[1] + _Z**2)
    low, high = np.minimum(low, change - unseen), np.maximum(high, change + unseen)
    return {name: change, f"{prefix}low": low.clip(min=-1), f"{prefix}high": high.clip(max=1)}


def best_share_columns(
    credit: Float[Tensor, "prompt choice k"], lengths: slice | None, name: str, prefix: str = ""
) -> dict[str, Any]:
    """The share under the best choice at each k, or its mean over `lengths`.

    A choice that is best on these prompts was also lucky on them. So the lower bound takes off
    the largest luck that any choice has in a resample, and not only the winner's.
    """
    draws = mean_of(credit).draws
    best = draws.take_along_dim(draws[:1].argmax(1, keepdim=True), dim=1)[:, 0]
    without_luck = best[0] - (draws - draws[0]).amax(1)
    trials = len(credit)
    if lengths:
        trials *= best[:, lengths].shape[1]
        best, without_luck = best[:, lengths].mean(1), without_luck[:, lengths].mean(1)
    columns = share_columns(Estimate(best), trials, name, prefix)
    if credit.shape[1] > 1:
        _, low, _ = Estimate(without_luck).columns(name, prefix).values()
        columns[f"{prefix}low"] = np.minimum(columns[f"{prefix}low"], low).clip(min=0)
    return columns
