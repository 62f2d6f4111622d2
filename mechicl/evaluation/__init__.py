"""Scoring predictors in and out of distribution."""

from mechicl.evaluation.results import Results, evaluate, measure
from mechicl.tasks.shifts import Test
