"""Verdicts from intervals. A claim holds or fails only if its intervals settle it."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

import pandas as pd

# The papers' words, as numbers. Errors are normalised so that predicting 0 scores about 1.
NEAR_ZERO = 0.05  # what prints as 0.0 in Naim et al.'s tables
SOLVED = 0.25
UNSOLVED = 0.5
SIMILAR = 1.25  # a ratio


class Verdict(StrEnum):
    HOLDS = "holds"
    FAILS = "fails"
    INCONCLUSIVE = "inconclusive"


@dataclass(frozen=True)
class Claim:
    text: str
    judge: Callable[[pd.DataFrame], Verdict]


class Span(NamedTuple):
    low: float
    high: float

    def times(self, factor: float) -> "Span":
        return Span(self.low * factor, self.high * factor)


def span(table: pd.DataFrame, column: str = "error", **where: object) -> Span:
    """The interval of the matching rows' mean, widened to cover every seed's.

    A column's bounds are the `low` and `high` that follow it. Without them it counts as exact.
    """
    for key, value in where.items():
        table = table[table[key] == value]
    if table.empty:
        raise LookupError(f"No row has {where}.")
    after = list(table.columns[table.columns.get_loc(column) + 1 :][:2])
    ends = after if [name.rpartition("_")[2] for name in after] == ["low", "high"] else [column] * 2
    seeds = table.groupby("seed" if "seed" in table else lambda _: 0)
    return Span(seeds[ends[0]].mean().min(skipna=False), seeds[ends[1]].mean().max(skipna=False))


def below(first: Span | float, second: Span | float) -> Verdict:
    a, b = (each if isinstance(each, Span) else Span(each, each) for each in (first, second))
    if a.high < b.low:
        return Verdict.HOLDS
    return Verdict.FAILS if a.low >= b.high else Verdict.INCONCLUSIVE


def similar(first: Span, second: Span) -> Verdict:
    return all_of([below(first, second.times(SIMILAR)), below(second, first.times(SIMILAR))])


def all_of(verdicts: Iterable[Verdict]) -> Verdict:
    found = set(verdicts)
    if Verdict.FAILS in found:
        return Verdict.FAILS
    return Verdict.HOLDS if found == {Verdict.HOLDS} else Verdict.INCONCLUSIVE


def given(premise: Verdict, verdict: Verdict) -> Verdict:
    """A claim about a model that has learnt its task says nothing of one that has not."""
    return verdict if premise is Verdict.HOLDS else Verdict.INCONCLUSIVE


def once_learnt(judge: Callable[[pd.DataFrame], Verdict]) -> Callable[[pd.DataFrame], Verdict]:
    """For a claim of failure, which a model that learnt nothing would satisfy too."""
    return lambda table: given(below(table["training_error"].max(), UNSOLVED), judge(table))
