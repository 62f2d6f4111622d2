"""Causal normalisation of labels, which makes predictions scale with the labels."""

import torch
from jaxtyping import Float
from torch import Tensor

from mechicl.tasks.layouts import Tokens


def causal_scale(tokens: Tokens, labels: slice) -> Float[Tensor, "batch pos 1"]:
    """At each token, the root mean square of the labels up to it; 0 before the first."""
    counted = torch.zeros_like(tokens[:1, :, :1])
    counted[:, labels] = 1
    energy = (tokens * counted).square().sum(-1, keepdim=True).cumsum(1)
    return (energy / counted.cumsum(1).clamp(min=1)).sqrt()


def normalise(tokens: Tokens, labels: slice, scale: Float[Tensor, "batch pos 1"]) -> Tokens:
    divisor = torch.ones_like(scale)
    divisor[:, labels] = scale[:, labels].clamp(min=torch.finfo(scale.dtype).tiny)
    return tokens / divisor
