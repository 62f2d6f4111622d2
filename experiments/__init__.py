"""The papers' figures and tables, as values, and what a user's own experiment is made of."""

from mechicl.experiments.catalog import CATALOG
from mechicl.experiments.claims import (
    Claim,
    Verdict,
    all_of,
    below,
    given,
    once_learnt,
    similar,
    span,
)
from mechicl.experiments.experiment import Bench, Experiment, over_seeds
from mechicl.experiments.reproduction import Reproduction
from mechicl.experiments.scales import Scale, scale_named
