"""Which parts write the prediction?"""

import pandas as pd
import torch

from mechicl.evaluation.estimates import Estimate, RunningMean
from mechicl.hooks import PROMPTS, all_sites, batches, measurement
from mechicl.model import Transformer
from mechicl.model.tokens import X_TOKENS
from mechicl.predictor import Inputs, Labels
from mechicl.probes.representation.streams import DirectEffect
from mechicl.tasks import Task


@measurement
def contributions(model: Transformer, xs: Inputs, ys: Labels) -> dict[str, Labels]:
    """Each part's direct contribution to each prediction. They sum to the prediction.

    On a model with hooks, the part `hooks` is what they add to the stream or to the read-out.
    """
    layers, mlps = all_sites(model, "attn"), all_sites(model, "mlp")
    names = ["blocks.0.hook_resid_pre", *{site.hook for site in all_sites(model, "head") + mlps}]
    effect = DirectEffect(model, model.to_tokens(xs, ys), names)
    heads = [head for site in layers for head in effect.of_heads(site.layer).unbind(1)]
    parts = {"embedding": effect.of(names[0])}
    parts |= {str(site): part for site, part in zip(all_sites(model, "head"), heads, strict=True)}
    parts |= {str(site): effect.of(site.hook) for site in mlps} | {"bias": effect.of_biases()}
    if model.is_hooked:
        parts["hooks"] = effect.output[:, X_TOKENS] - sum(parts.values())
    return parts


def attribution(
    model: Transformer, *, prompts: int = PROMPTS, seed: int = 0, task: Task | None = None
) -> pd.DataFrame:
    """Each part's share of the prediction, by projection onto it. The shares sum to 1."""
    overlaps = RunningMean()
    for drawn, _ in batches(model, prompts, seed, task):
        parts = contributions(model, drawn.xs, drawn.ys)
        stacked = torch.stack(list(parts.values()), dim=1)
        overlaps.add((stacked * stacked.sum(1, keepdim=True)).sum((2, 3)))
    draws = overlaps.result().draws
    shares = Estimate(draws / draws.sum(1, keepdim=True))
    return pd.DataFrame({"site": list(parts)} | shares.columns("share"))
