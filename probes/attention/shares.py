"""Does a head look at inputs or at labels?"""

from collections.abc import Callable

import pandas as pd
import torch

from mechicl.hooks import PROMPTS
from mechicl.model import Transformer
from mechicl.model.tokens import X_TOKENS, Y_TOKENS
from mechicl.predictor import Inputs
from mechicl.probes.attention.patterns import Statistic, attention_to
from mechicl.probes.attention.scoring import from_queries, score_patterns
from mechicl.tasks import Task


def _share_on(keys: slice) -> Callable[[Inputs], Statistic]:
    return lambda xs: attention_to(
        from_queries(torch.ones(1, xs.shape[1], xs.shape[1], dtype=torch.bool), keys)
    )


def x_share(
    model: Transformer, *, prompts: int = PROMPTS, seed: int = 0, task: Task | None = None
) -> pd.DataFrame:
    """The share of attention that goes to inputs."""
    return score_patterns(model, _share_on(X_TOKENS), prompts, seed, task)


def y_share(
    model: Transformer, *, prompts: int = PROMPTS, seed: int = 0, task: Task | None = None
) -> pd.DataFrame:
    """The share of attention that goes to labels."""
    return score_patterns(model, _share_on(Y_TOKENS), prompts, seed, task)
