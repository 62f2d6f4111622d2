"""How widely does a head spread its attention?"""

from math import log

import pandas as pd
import torch
from torch import Tensor

from mechicl.hooks import PROMPTS
from mechicl.model import Model
from mechicl.probes.attention.patterns import Pattern, head_score
from mechicl.probes.attention.scoring import require_patterns, score_patterns
from mechicl.tasks import Task


def _entropy_of(pattern: Pattern) -> tuple[Tensor, Tensor]:
    return torch.special.entr(pattern).sum(-1), torch.ones(1, pattern.shape[2], dtype=torch.bool)


@head_score(needs=[require_patterns])
def entropy(
    model: Model, *, prompts: int = PROMPTS, seed: int = 0, task: Task | None = None
) -> pd.DataFrame:
    """The entropy of a query's attention, in nats, over all tokens."""
    largest = log(model.layout.token_count((task or model.task).points))
    return score_patterns(model, lambda _: _entropy_of, prompts, seed, task, within=(0.0, largest))
