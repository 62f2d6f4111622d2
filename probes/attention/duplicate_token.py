"""Which heads look at earlier copies of the query?"""

import pandas as pd

from mechicl.hooks import PROMPTS
from mechicl.model import Transformer
from mechicl.probes.attention.patterns import attention_to
from mechicl.probes.attention.scoring import copies, score_patterns
from mechicl.tasks import Task


def duplicate_token(
    model: Transformer, *, prompts: int = PROMPTS, seed: int = 0, task: Task | None = None
) -> pd.DataFrame:
    """Attention to earlier copies of the query."""
    return score_patterns(model, lambda xs: attention_to(copies(xs)), prompts, seed, task, True)
