"""After which block is the answer there?"""

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from mechicl.evaluation.estimates import RunningMean
from mechicl.hooks import PROMPTS, batches, measurement
from mechicl.model import Transformer
from mechicl.model.tokens import X_TOKENS
from mechicl.predictor import Inputs, Labels
from mechicl.probes.representation.streams import DirectEffect, depths
from mechicl.tasks import Task


@measurement
def layer_predictions(
    model: Transformer, xs: Inputs, ys: Labels
) -> Float[Tensor, "depth batch point y_dim"]:
    """The model's own read-out, applied after 0, 1, ... blocks."""
    *earlier, _ = depths(model)
    effect = DirectEffect(model, model.to_tokens(xs, ys), earlier)
    # Hooks on the read-out see every token, as they do in a pass.
    read = [model.unembed(model.ln_final(effect.cache[name]))[:, X_TOKENS] for name in earlier]
    return torch.stack([*(each * effect.label_scale for each in read), effect.output[:, X_TOKENS]])


def layer_readout(
    model: Transformer, *, prompts: int = PROMPTS, seed: int = 0, task: Task | None = None
) -> pd.DataFrame:
    """The error of the model's own read-out after each block, by context length."""
    errors = RunningMean()
    for drawn, _ in batches(model, prompts, seed, task):
        squares = (layer_predictions(model, drawn.xs, drawn.ys).cpu() - drawn.ys).square()
        errors.add(squares.mean(-1).transpose(0, 1) / (task or model.task).error_scale)
    result = errors.result()
    axes = pd.MultiIndex.from_product(map(range, result.draws.shape[1:]), names=["blocks", "k"])
    return axes.to_frame(index=False).assign(**result.columns("error"))
