"""Means over prompts with bootstrap intervals, in memory that does not grow with the prompts."""

import warnings
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor

from mechicl.seeding import Stream, generator

REPLICATES = 500
FEW_PROMPTS = 8


@dataclass(frozen=True)
class Estimate:
    """`draws[0]` is the estimate, and the other rows are its bootstrap replicates.

    Estimates from one set of prompts share their resampling, so arithmetic on their draws
    gives paired intervals.
    """

    draws: Tensor

    def __getitem__(self, index: Any) -> "Estimate":
        return Estimate(self.draws[(slice(None), *(index if type(index) is tuple else (index,)))])

    def columns(self, name: str, prefix: str = "") -> dict[str, Any]:
        """The estimate and its 95% interval, flattened into table columns."""
        levels = self.draws.new_tensor([0.025, 0.975])
        low, high = self.draws[1:].flatten(1 if self.draws.ndim > 1 else 0).quantile(levels, dim=0)
        named = {name: self.draws[0], f"{prefix}low": low, f"{prefix}high": high}
        scalar = self.draws.ndim == 1
        return {key: v.item() if scalar else v.flatten().numpy() for key, v in named.items()}


class RunningMean:
    """The Bayesian bootstrap: each prompt has an exponential weight in each replicate."""

    def __init__(self) -> None:
        self.rng = generator(Stream.RESAMPLE, "bootstrap")
        self.total = self.weight = torch.zeros((), dtype=torch.float64)
        self.count = 0

    def add(self, values: Tensor) -> None:
        """`values` has one row for each prompt."""
        values = values.detach().cpu().double()
        weights = values.new_empty(len(values), 1 + REPLICATES).exponential_(generator=self.rng)
        weights[:, 0] = 1
        self.count += len(values)
        self.total = self.total + torch.tensordot(weights.T, values, dims=1)
        self.weight = self.weight + weights.sum(0).reshape(-1, *[1] * (values.ndim - 1))

    def result(self) -> Estimate:
        draws = self.total / self.weight
        if self.count == 1:
            draws[1:] = torch.nan  # one prompt gives no interval
        elif self.count < FEW_PROMPTS:
            _warn_once(self.count)
        return Estimate(draws)


@cache
def _warn_once(count: int) -> None:
    warnings.warn(f"Intervals over {count} prompts are too narrow.", stacklevel=1)


def mean_of(values: Tensor) -> Estimate:
    mean = RunningMean()
    mean.add(values)
    return mean.result()
