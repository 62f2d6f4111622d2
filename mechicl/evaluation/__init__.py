"""Scoring predictors in and out of distribution."""

from mechicl.evaluation.condition import Test
from mechicl.evaluation.results import Results, evaluate, measure
from mechicl.evaluation.suites import SUITES
