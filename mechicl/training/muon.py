"""Muon for the blocks' matrices (Jordan et al. 2024), batched over matrices of one shape."""

from collections import defaultdict

import torch
from jaxtyping import Float
from torch import Tensor

MOMENTUM = 0.85  # runs are short, and the usual 0.95 lags behind them


def orthogonalise(matrices: Float[Tensor, "n rows columns"]) -> Float[Tensor, "n rows columns"]:
    """Five quintic Newton-Schulz steps, which move every singular value near to 1."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalise(matrices.mT).mT
    x = matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-12)
    for _ in range(5):
        gram = x @ x.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=-4.7750, alpha=2.0315)
        x = torch.baddbmm(x, polynomial, x, beta=3.4445)
    return x


def _as_matrix(name: str, weight: Tensor) -> Tensor:
    """A view as [..., d_model, a, b], so that all of a layer's heads form one matrix."""
    leaf = name.rsplit(".", 1)[-1]
    if leaf in ("W_in", "W_out"):
        weight = weight.unsqueeze(-3)
    return weight.movedim(-1 if leaf in ("W_O", "W_out") else -2, -3)


class Muon:
    """torch.optim.Muon takes only 2-D weights, one at a time, which is slow for small models."""

    def __init__(self, weights: dict[str, Tensor], dtype: torch.dtype) -> None:
        self.dtype = dtype
        self.groups: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for name, weight in weights.items():
            self.groups["x".join(map(str, _as_matrix(name, weight).shape[-3:]))][name] = weight
        self.momenta = {
            key: torch.stack([torch.zeros_like(_as_matrix(*item)) for item in group.items()])
            for key, group in self.groups.items()
        }

    @torch.no_grad()
    def step(self, rate: Tensor) -> None:
        for key, group in self.groups.items():
            gradients = torch.stack([_as_matrix(name, w.grad) for name, w in group.items()])  # type: ignore[arg-type]
            momentum = self.momenta[key].lerp_(gradients, 1 - MOMENTUM)
            nesterov = gradients.lerp_(momentum, MOMENTUM).flatten(-2).flatten(0, -3)
            updates = orthogonalise(nesterov.to(self.dtype)).float().reshape(momentum.shape)
            # This factor gives an update the size of Adam's, so that both take one rate.
            updates = updates * (rate * (0.2 * max(nesterov.shape[1:]) ** 0.5))
            torch._foreach_sub_([_as_matrix(*item) for item in group.items()], updates.unbind())
