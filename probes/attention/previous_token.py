"""Which heads look at the token before?"""

import pandas as pd
import torch

from mechicl.hooks import PROMPTS
from mechicl.model import Transformer
from mechicl.model.tokens import TOKEN_KINDS, TokenKind, token_count
from mechicl.predictor import Inputs
from mechicl.probes.attention.patterns import Statistic, attention_to, one_back
from mechicl.probes.attention.scoring import score_patterns
from mechicl.tasks import Task


def previous_token(
    model: Transformer,
    *,
    tokens: TokenKind = "y",
    prompts: int = PROMPTS,
    seed: int = 0,
    task: Task | None = None,
) -> pd.DataFrame:
    """Attention to the token before, by default from labels: that is what ties y to its x."""

    def statistic(xs: Inputs) -> Statistic:
        previous = one_back(token_count(xs.shape[1]))
        keys = torch.zeros_like(previous)
        keys[:, TOKEN_KINDS[tokens]] = previous[:, TOKEN_KINDS[tokens]]
        return attention_to(keys)

    return score_patterns(model, statistic, prompts, seed, task)
