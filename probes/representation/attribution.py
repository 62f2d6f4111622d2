"""Which parts write the prediction?"""

import pandas as pd
import plotly.graph_objects as go
import torch

from mechicl.evaluation.estimates import Estimate, RunningMean
from mechicl.hooks import PROMPTS, batches, measurement
from mechicl.model import Transformer
from mechicl.predictor import Labels
from mechicl.probes.registry import PROBES, register
from mechicl.probes.representation.streams import STREAM_START, DirectEffect, centred
from mechicl.report import dots
from mechicl.tasks import Task
from mechicl.tasks.prompts import Points


@measurement
def contributions(model: Transformer, xs: Points, ys: Points) -> dict[str, Labels]:
    """Each part's direct contribution to each prediction. They sum to it, or to its logits.

    On a model with hooks, the part `hooks` is what they add to the stream or to the read-out.
    """
    PROBES["attribution"].require(model)
    heads = model.sites("head")
    wholes = ([] if heads else model.sites("attn")) + model.sites("mlp")
    names = {STREAM_START, *(site.hook for site in heads + wholes)}
    effect = DirectEffect(model, model.to_tokens(xs, ys), names)
    by_layer = {layer: effect.of_heads(layer) for layer in {site.layer for site in heads}}
    parts = {"embedding": effect.of(STREAM_START)}
    parts |= {str(site): by_layer[site.layer][:, site.head] for site in heads}
    parts |= {str(site): effect.of(site.hook) for site in wholes} | {"bias": effect.of_biases()}
    if model.is_hooked:
        parts["hooks"] = effect.output[:, model.layout.queries] - sum(parts.values())
    return parts


def _draw(table: pd.DataFrame) -> list[go.Figure]:
    return dots(table, "site", "share")


@register(draw=_draw)
def attribution(
    model: Transformer, *, prompts: int = PROMPTS, seed: int = 0, task: Task | None = None
) -> pd.DataFrame:
    """Each part's share of the prediction, by projection onto it. The shares sum to 1."""
    overlaps = RunningMean()
    for drawn, _ in batches(model, prompts, seed, task):
        parts = contributions(model, drawn.xs, drawn.ys)
        stacked = centred(model.task, torch.stack(list(parts.values()), dim=1))
        overlaps.add((stacked * stacked.sum(1, keepdim=True)).sum((2, 3)))
    draws = overlaps.result().draws
    shares = Estimate(draws / draws.sum(1, keepdim=True))
    return pd.DataFrame({"site": list(parts)} | shares.columns("share"))
