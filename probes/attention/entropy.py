"""How widely does a head spread its attention?"""

from collections.abc import Iterator
from math import log

import pandas as pd
import torch
from torch import Tensor

from mechicl.hooks import PROMPTS
from mechicl.model import Model
from mechicl.probes.attention.head_scores import by_score, head_score
from mechicl.probes.attention.patterns import Pattern
from mechicl.probes.attention.scoring import PatternScore, require_patterns, score_patterns
from mechicl.probes.wording import with_interval
from mechicl.table_text import cell_text as number
from mechicl.tasks import Task


def _entropy_of(pattern: Pattern) -> tuple[Tensor, Tensor]:
    return torch.special.entr(pattern).sum(-1), torch.ones(1, pattern.shape[2], dtype=torch.bool)


def spread(model: Model, task: Task | None = None) -> PatternScore:
    largest = log(model.layout.token_count((task or model.task).points))
    return PatternScore(lambda _: _entropy_of, within=(0.0, largest))


def _findings(table: pd.DataFrame) -> Iterator[str]:
    heads = by_score(table)
    widest, narrowest = heads.iloc[0], heads.iloc[-1]
    yield (
        f"The most focused head is {narrowest['name']}, with an entropy of "
        f"{with_interval(narrowest, 'score')}. The highest is {number(widest['score'])}, for "
        f"{widest['name']}, and even attention would have {number(widest['chance'])}."
    )


@head_score(
    "How widely does each head spread its attention?",
    "entropy",
    "Its entropy, in nats, is 0 if it looks at one token, and log n if it looks evenly at n. The "
    "darkest colour is even attention to all earlier tokens.",
    _findings,
    reach=lambda table: table["chance"].iloc[0],
    needs=[require_patterns],
)
def entropy(
    model: Model, *, prompts: int = PROMPTS, seed: int = 0, task: Task | None = None
) -> pd.DataFrame:
    """Measure how widely each head spreads its attention.

    Returns a row for each `layer` and `head`. Its `score` is the mean entropy over all tokens, in
    nats: 0 for a head that looks at one token, and `chance` for one that looks evenly at all.
    """
    return score_patterns(model, spread(model, task), prompts, seed, task)
