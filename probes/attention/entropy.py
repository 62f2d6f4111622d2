"""How widely does a head spread its attention?"""

from math import log

import pandas as pd

from mechicl.hooks import PROMPTS
from mechicl.model import Transformer
from mechicl.model.tokens import token_count
from mechicl.probes.attention.patterns import entropy_of
from mechicl.probes.attention.scoring import score_patterns
from mechicl.tasks import Task


def entropy(
    model: Transformer, *, prompts: int = PROMPTS, seed: int = 0, task: Task | None = None
) -> pd.DataFrame:
    """The entropy of a query's attention, in nats, over all tokens."""
    largest = log(token_count((task or model.task).points))
    return score_patterns(model, lambda _: entropy_of, prompts, seed, task, within=(0.0, largest))
