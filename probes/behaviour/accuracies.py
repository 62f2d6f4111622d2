"""Intervals for accuracies, which are shares of a few prompts and often lie at 0 or 1."""

from math import log, sqrt
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float
from torch import Tensor

from mechicl.evaluation.estimates import Estimate, mean_of
from mechicl.evaluation.intervals import SHARE
from mechicl.tasks.shifts import later_half

_Z = 1.96


def difference_columns(
    changes: Float[Tensor, "prompt answer *row"], name: str, prefix: str = ""
) -> dict[str, Any]:
    """The mean of paired differences between answers. It allows for a difference not yet seen."""
    change, low, high = mean_of(changes.mean(1)).columns(name, prefix, (-1, 1)).values()
    unseen = _Z**2 / (changes.shape[0] * changes.shape[1] + _Z**2)
    low, high = np.minimum(low, change - unseen), np.maximum(high, change + unseen)
    return {name: change, f"{prefix}low": low.clip(min=-1), f"{prefix}high": high.clip(max=1)}


def best_share_columns(
    credit: Float[Tensor, "prompt choice k"], lengths: slice | None, name: str, prefix: str = ""
) -> dict[str, Any]:
    """The share under the best choice at each k, or its mean over `lengths`.

    A choice that is best on these prompts was also lucky on them, and that luck does not average
    out over lengths. So the lower bound takes off the most that it can be expected to be.
    """
    draws, (count, choices, _) = mean_of(credit).draws, credit.shape
    best = draws.take_along_dim(draws[:1].argmax(1, keepdim=True), dim=1)[:, 0]
    luck = sqrt(2 * log(choices) / count) * credit.std(0, correction=0).amax(0)
    if lengths:
        best, luck = best[:, lengths].mean(1), luck[lengths].mean()
    columns = Estimate(best).columns(name, prefix, SHARE)
    return columns | {f"{prefix}low": np.maximum(columns[f"{prefix}low"] - luck.numpy(), 0)}


def by_length(credit: Tensor, **columns: object) -> pd.DataFrame:
    """`credit` is [prompt, k], or [prompt, mapping, k] to take the best mapping at each k.

    `late` is the mean over the later half of the prompt.
    """
    lengths = credit.shape[-1]
    credit = credit.reshape(len(credit), -1, lengths)
    accuracy = best_share_columns(credit, None, "accuracy")
    late = best_share_columns(credit, later_half(lengths), "late", "late_")
    return pd.DataFrame(columns | {"k": np.arange(lengths)} | accuracy | late)


def late_rows(table: pd.DataFrame) -> pd.DataFrame:
    return table[table["k"] >= later_half(table["k"].max() + 1).start]
