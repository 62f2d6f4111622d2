"""Which heads copy the label that they look at into the prediction?"""

import pandas as pd
import torch
from einops import rearrange, reduce
from torch.nn.functional import one_hot

from mechicl.evaluation.estimates import Estimate, RunningMean
from mechicl.hooks import PROMPTS, at_each_layer, batches, measurement
from mechicl.model import Transformer
from mechicl.probes.attention.patterns import head_score, head_table
from mechicl.probes.attention.scoring import (
    repeating_order,
    require_patterns,
)
from mechicl.probes.representation.streams import DirectEffect, centred
from mechicl.tasks import Task
from mechicl.tasks.layouts import Symbols


@head_score(needs=[require_patterns])
@measurement
def copying(
    model: Transformer, *, prompts: int = PROMPTS, seed: int = 0, task: Task | None = None
) -> pd.DataFrame:
    """How far a head's direct output raises the prediction, per unit of the label it attends to.

    On symbols, that is how far it raises the logit of the symbol that it attends to.
    """
    task, layout = task or model.task, model.layout
    pattern_names, z_names = (at_each_layer(model, f"attn.hook_{n}") for n in ("pattern", "z"))
    order, sums = repeating_order(task), RunningMean()
    for drawn, _ in batches(model, prompts, seed, task):
        xs, ys = drawn.xs[:, order], drawn.ys[:, order]
        tokens = model.to_tokens(xs, ys)
        effect = DirectEffect(model, tokens, [*pattern_names, *z_names])
        to_labels = torch.stack(
            [effect.cache[name][:, :, layout.queries, layout.labels] for name in pattern_names], 1
        )
        if isinstance(layout, Symbols):
            ys = centred(task, one_hot(tokens[:, layout.labels], layout.count).float())
        attended = to_labels @ rearrange(ys.to(to_labels), "batch key y -> batch 1 1 key y")
        output = torch.stack([effect.of_heads(layer) for layer in range(len(z_names))], 1)
        output = centred(task, output)
        terms = torch.stack([attended, output, attended * output, attended**2], dim=-1)
        sums.add(reduce(terms, "batch layer head point y term -> batch layer head y term", "mean"))
    attended, output, product, square = sums.result().draws.unbind(-1)
    variance = (square - attended**2).sum(-1).clamp(min=1e-12)
    covariance = (product - attended * output).sum(-1)
    return head_table(Estimate(covariance / variance)).assign(chance=0.0)
