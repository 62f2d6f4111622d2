"""Which heads look at what followed the query last time?"""

import pandas as pd

from mechicl.hooks import PROMPTS
from mechicl.model import Transformer
from mechicl.probes.attention.patterns import attention_to, successors
from mechicl.probes.attention.scoring import copies, score_patterns
from mechicl.tasks import Task


def prefix_matching(
    model: Transformer, *, prompts: int = PROMPTS, seed: int = 0, task: Task | None = None
) -> pd.DataFrame:
    """Attention to the labels that followed earlier copies of the query."""
    return score_patterns(
        model, lambda xs: attention_to(successors(copies(xs))), prompts, seed, task, True
    )
