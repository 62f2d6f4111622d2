"""Scores of attention patterns, for any transformer: the small ones and language models."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any, TypeAlias

import pandas as pd
import plotly.graph_objects as go
import torch
from jaxtyping import Bool, Float
from torch import Tensor
from torch.nn.functional import pad

from mechicl.evaluation.estimates import Estimate, RunningMean
from mechicl.evaluation.intervals import ANY, SHARE, Range
from mechicl.hooks import hooked
from mechicl.report.figures import heatmaps
from mechicl.report.tables import cell_text as number

Pattern: TypeAlias = Float[Tensor, "batch head query key"]
KeyMask: TypeAlias = Bool[Tensor, "#batch query key"]
# Maps a pattern to a number for each query, and says which queries count.
Statistic: TypeAlias = Callable[
    [Pattern], tuple[Float[Tensor, "batch head query"], Bool[Tensor, "#batch query"]]
]


class _Enough(Exception):
    """Ends a pass once the last pattern has been seen."""


def earlier_copies(same: KeyMask) -> KeyMask:
    return same.tril(-1)


def successors(keys: KeyMask) -> KeyMask:
    return pad(keys[..., :-1], (1, 0))


def one_back(length: int) -> KeyMask:
    return torch.ones(length - 1, dtype=torch.bool).diag(-1)[None]


def attention_to(keys: KeyMask, queries: Bool[Tensor, "#batch query"] | None = None) -> Statistic:
    """The attention summed over `keys`, by default at each query that has any."""
    counted = keys.any(-1) if queries is None else queries
    return lambda pattern: ((pattern * keys[:, None].to(pattern.device)).sum(-1), counted)


def entropy_of(pattern: Pattern) -> tuple[Tensor, Tensor]:
    return torch.special.entr(pattern).sum(-1), torch.ones(1, pattern.shape[2], dtype=torch.bool)


def score_heads(
    model: Any, passes: Iterable[tuple[Tensor, Statistic]], within: Range = SHARE
) -> pd.DataFrame:
    """Average a statistic over queries. Chance is what uniform causal attention would score."""
    layers = range(model.cfg.n_layers)
    scores, chance, counts = RunningMean(), RunningMean(), RunningMean()
    for tokens, statistic in passes:
        found: list[Tensor] = []

        def keep(
            pattern: Pattern, statistic: Statistic = statistic, found: list[Tensor] = found
        ) -> None:
            found.append(statistic(pattern.float())[0].cpu())
            if len(found) == len(layers):
                raise _Enough

        hooks = {f"blocks.{layer}.attn.hook_pattern": keep for layer in layers}
        with hooked(model, hooks), suppress(_Enough):
            model(tokens)
        uniform = torch.ones(1, 1, tokens.shape[1], tokens.shape[1]).tril()
        at_chance, counted = statistic(uniform / uniform.sum(-1, keepdim=True))
        counted = counted.cpu().expand(tokens.shape[:2])
        scores.add((torch.stack(found, 1) * counted[:, None, None]).sum(-1))
        chance.add((at_chance[:, 0] * counted).sum(-1))
        counts.add(counted.sum(-1))
    queries = counts.result().draws
    table = head_table(Estimate(scores.result().draws / queries[:, None, None]), within)
    return table.assign(chance=float(chance.result().draws[0] / queries[0]))


def head_table(scores: Estimate, within: Range = ANY) -> pd.DataFrame:
    """A row for each head, from an estimate of shape [layer, head]."""
    heads = pd.MultiIndex.from_product(map(range, scores.draws.shape[1:]), names=["layer", "head"])
    return heads.to_frame(index=False).assign(**scores.columns("score", within=within))


def head_names(table: pd.DataFrame, prefix: str = "") -> pd.Series:
    return "L" + table[f"{prefix}layer"].astype(str) + "H" + table[f"{prefix}head"].astype(str)


def head_grid(table: pd.DataFrame) -> list[go.Figure]:
    return heatmaps(table, "head", "layer", "score")


def head_findings(table: pd.DataFrame) -> Iterator[str]:
    top = table.nlargest(5, "score")
    scores = ", ".join(
        f"{name} {number(s)}" for name, s in zip(head_names(top), top["score"], strict=True)
    )
    yield f"The highest scores: {scores}." + (
        f" Chance is {number(top['chance'].iloc[0])}." if "chance" in top else ""
    )


def between_heads(value: str) -> Callable[[pd.DataFrame], list[go.Figure]]:
    def draw(table: pd.DataFrame) -> list[go.Figure]:
        named = table.assign(sender=head_names(table, "from_"), receiver=head_names(table))
        return heatmaps(named, "sender", "receiver", value, "kind")

    return draw
