"""A few predictions that stand for the code of a user's model, which its spec cannot describe."""

import torch
from torch import Tensor

from mechicl.seeding import Stream, generator
from mechicl.training import RunSpec
from mechicl.training.trainer import initial_model

_PROMPTS, _NUMBERS = 2, 16


def model_sample(spec: RunSpec, weights: dict[str, Tensor]) -> list[float] | None:
    """What today's code predicts with these weights, on the CPU. None if they do not fit it."""
    model = initial_model(spec)
    try:
        model.load_state_dict(weights)
    except RuntimeError:
        return None
    prompts = spec.task.sample(_PROMPTS, generator(Stream.FIXED, "model sample"))
    predictions = model.predict(prompts.xs, prompts.ys).flatten()
    return predictions[torch.linspace(0, len(predictions) - 1, _NUMBERS).round().long()].tolist()
