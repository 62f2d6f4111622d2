"""The papers' figures and tables, as values, and what a user's own experiment is made of."""

from mechicl.experiments.catalog import CATALOG
from mechicl.experiments.claims import (
    Claim,
    Premise,
    Verdict,
    all_of,
    any_of,
    below,
    given,
    similar,
)
from mechicl.experiments.experiment import Bench, Experiment, over_seeds
from mechicl.experiments.premises import learnt
from mechicl.experiments.reproduction import Reproduction
from mechicl.experiments.scales import Scale, scale_named
from mechicl.experiments.spans import span
