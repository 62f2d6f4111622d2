"""What the head scores share: the prompts that they are taken on."""

from collections.abc import Callable, Iterator

import pandas as pd
import torch
from torch import Tensor

from mechicl.errors import NotApplicable
from mechicl.evaluation.intervals import SHARE, Range
from mechicl.hooks import batches, measurement, require_heads
from mechicl.model import Transformer
from mechicl.model.tokens import X_TOKENS, token_count
from mechicl.predictor import Inputs, Labels
from mechicl.probes.attention.patterns import KeyMask, Statistic, earlier_copies, score_heads
from mechicl.tasks import Task, Words

REPEATS = 4


def with_repeats(task: Task, xs: Inputs, ys: Labels) -> tuple[Inputs, Labels]:
    """Prompts in which inputs recur: a retrieval task's own, or a quarter of each, repeated."""
    if isinstance(task.inputs, Words) and task.inputs.count < task.points:
        return xs, ys
    order = torch.arange(task.points) % max(1, task.points // REPEATS)
    return xs[:, order], ys[:, order]


def from_queries(between_points: Tensor, keys: slice) -> KeyMask:
    """Lay a [batch, point, point] mask out over tokens, with x tokens as its queries."""
    length = token_count(between_points.shape[1])
    mask = torch.zeros(len(between_points), length, length, dtype=torch.bool)
    mask[:, X_TOKENS, keys] = between_points
    return mask


def copies(xs: Inputs) -> KeyMask:
    return earlier_copies(from_queries((xs[:, :, None] == xs[:, None]).all(-1), X_TOKENS))


def require_patterns(model: Transformer) -> None:
    require_heads(model)
    if model.architecture.attention == "linear":
        raise NotApplicable(f"{model.name} has linear attention, whose weights are not shares.")
    if model.task.points < 2:
        raise NotApplicable("Head scores need prompts of at least two points.")


@measurement
def score_patterns(
    model: Transformer,
    statistic: Callable[[Inputs], Statistic],
    prompts: int,
    seed: int,
    task: Task | None,
    repeat: bool = False,
    within: Range = SHARE,
) -> pd.DataFrame:
    require_patterns(model)

    def passes() -> Iterator[tuple[Tensor, Statistic]]:
        for drawn, _ in batches(model, prompts, seed, task):
            xs, ys = (
                with_repeats(task or model.task, drawn.xs, drawn.ys)
                if repeat
                else (drawn.xs, drawn.ys)
            )
            yield model.to_tokens(xs, ys), statistic(xs)

    return score_heads(model, passes(), within)
