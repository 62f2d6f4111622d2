"""Which heads look at the labels of inputs that resemble the query?"""

import pandas as pd

from mechicl.errors import NotApplicable
from mechicl.estimators.neighbours import nearest_earlier
from mechicl.hooks import PROMPTS
from mechicl.model import Transformer
from mechicl.model.tokens import Y_TOKENS
from mechicl.predictor import Inputs
from mechicl.probes.attention.patterns import Statistic, attention_to
from mechicl.probes.attention.scoring import from_queries, score_patterns
from mechicl.tasks import Task


def soft_prefix_matching(
    model: Transformer,
    *,
    neighbours: int = 3,
    prompts: int = PROMPTS,
    seed: int = 0,
    task: Task | None = None,
) -> pd.DataFrame:
    """Attention to the labels of the inputs nearest the query."""
    if not 0 < neighbours < (task or model.task).points - 1:
        raise NotApplicable(
            "neighbours must be at least 1, and fewer than the examples in context."
        )

    def statistic(xs: Inputs) -> Statistic:
        nearest = nearest_earlier(xs, xs, neighbours)
        nearest[:, : neighbours + 1] = False  # these queries have no choice to make
        return attention_to(from_queries(nearest, Y_TOKENS))

    return score_patterns(model, statistic, prompts, seed, task)
