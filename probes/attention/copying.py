"""Which heads copy the label that they look at into the prediction?"""

import pandas as pd
import torch

from mechicl.evaluation.estimates import Estimate, RunningMean
from mechicl.hooks import PROMPTS, at_each_layer, batches, measurement
from mechicl.model import Transformer
from mechicl.model.tokens import X_TOKENS, Y_TOKENS
from mechicl.probes.attention.patterns import head_table
from mechicl.probes.attention.scoring import require_patterns, with_repeats
from mechicl.probes.representation.streams import DirectEffect
from mechicl.tasks import Task


@measurement
def copying(
    model: Transformer, *, prompts: int = PROMPTS, seed: int = 0, task: Task | None = None
) -> pd.DataFrame:
    """How far a head's direct output raises the prediction, per unit of the label it attends to."""
    require_patterns(model)
    pattern_names, z_names = (at_each_layer(model, f"attn.hook_{n}") for n in ("pattern", "z"))
    sums = RunningMean()
    for drawn, _ in batches(model, prompts, seed, task):
        xs, ys = with_repeats(task or model.task, drawn.xs, drawn.ys)
        effect = DirectEffect(model, model.to_tokens(xs, ys), [*pattern_names, *z_names])
        to_labels = torch.stack(
            [effect.cache[n][:, :, X_TOKENS, Y_TOKENS] for n in pattern_names], 1
        )
        attended = to_labels @ ys.to(to_labels)[:, None, None]
        output = torch.stack([effect.of_heads(layer) for layer in range(len(z_names))], 1)
        terms = torch.stack([attended, output, attended * output, attended**2], dim=-1)
        sums.add(terms.mean(3))
    attended, output, product, square = sums.result().draws.unbind(-1)
    variance = (square - attended**2).sum(-1).clamp(min=1e-12)
    return head_table(Estimate((product - attended * output).sum(-1) / variance)).assign(chance=0.0)
