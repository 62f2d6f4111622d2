"""Several models of one shape trained as one, since a small model alone leaves a GPU idle."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.func import vmap
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils.stateless import _reparametrize_module

from mechicl.model import Transformer
from mechicl.training.padded import PaddedStep
from mechicl.training.spec import RunSpec
from mechicl.training.step import GRADIENT_LIMIT


def stack_key(spec: RunSpec) -> object:
    """Runs with equal keys can be stacked. Seeds, curricula and what the task draws may differ."""
    own = {"seed", "task", "curriculum", "start_from"}
    shared = tuple(value for key, value in spec if key not in own)
    return shared, spec.task.dim, spec.task.y_dim, spec.task.points


class Stack(PaddedStep):
    """Weights, buffers and the optimisers' state have a first axis that counts the members."""

    def __init__(self, specs: Sequence[RunSpec], model: Transformer) -> None:
        weights = {
            name: weight.detach().expand(len(specs), *weight.shape).clone().requires_grad_()
            for name, weight in model.named_parameters()
        }
        super().__init__(specs, model, weights)

    def share(self, member: int, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        # Adam's step count is common to all, and Muon's first axis counts matrices.
        return {
            name: tensor.select(int(name.startswith("muon")), member) if tensor.ndim else tensor
            for name, tensor in tensors.items()
        }

    def predict(self, tokens: Tensor) -> Tensor:
        def one(weights: dict[str, Tensor], own: Tensor) -> Tensor:
            with _reparametrize_module(self.model, weights):
                return super(Stack, self).predict(own)

        # Under vmap, fused attention cannot tell that a backward pass follows, which then fails.
        with sdpa_kernel(SDPBackend.MATH):
            return vmap(one)(self.weights, tokens)

    def clip(self) -> None:
        gradients = [weight.grad for weight in self.weights.values() if weight.grad is not None]
        norms = torch.cat([gradient.flatten(1) for gradient in gradients], dim=1).norm(dim=1)
        factors = (GRADIENT_LIMIT / (norms + 1e-6)).clamp(max=1)
        for gradient in gradients:
            gradient.movedim(0, -1).mul_(factors)
