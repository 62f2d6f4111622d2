"""Optimisers at work: each moves some weights along their gradients, and has state to save."""

import torch
from torch import Tensor


class Update:
    """It reads the learning rate from a tensor, whose value a captured graph does not freeze."""

    def step(self) -> None:
        raise NotImplementedError

    def state(self) -> dict[str, Tensor]:
        """In mechicl's own updates these are the live tensors, and all exist from the start."""
        raise NotImplementedError

    def restore(self, saved: dict[str, Tensor]) -> None:
        for name, live in self.state().items():
            live.copy_(saved[name])

    def prepare_for_capture(self) -> None:
        """Called when the next step is the one that a CUDA graph records."""


class AdamUpdate(Update):
    def __init__(
        self, weights: dict[str, Tensor], rate: Tensor, betas: tuple[float, float]
    ) -> None:
        self.weights = weights
        all_real = all(weight.is_floating_point() for weight in weights.values())
        self.adam = torch.optim.Adam(weights.values(), lr=rate, betas=betas, fused=all_real)
        for weight in weights.values():
            moments = {key: torch.zeros_like(weight) for key in ("exp_avg", "exp_avg_sq")}
            self.adam.state[weight] = moments | {"step": torch.zeros_like(rate)}

    def step(self) -> None:
        self.adam.step()

    def prepare_for_capture(self) -> None:
        self.adam.param_groups[0]["capturable"] = True  # any sooner, and Adam would warn

    def state(self) -> dict[str, Tensor]:
        return {
            f"{name}.{key}": value
            for name, weight in self.weights.items()
            for key, value in self.adam.state[weight].items()
        }


class SgdUpdate(Update):
    """torch.optim.SGD makes its momenta during the first step, too late for a graph or a stack."""

    def __init__(self, weights: dict[str, Tensor], rate: Tensor, momentum: float) -> None:
        self.weights, self.rate, self.momentum = weights, rate, momentum
        self.momenta = {name: torch.zeros_like(weight) for name, weight in weights.items()}

    @torch.no_grad()
    def step(self) -> None:
        gradients = {name: w.grad for name, w in self.weights.items() if w.grad is not None}
        weights = [self.weights[name] for name in gradients]
        momenta = [self.momenta[name] for name in gradients]
        torch._foreach_mul_(momenta, self.momentum)
        torch._foreach_add_(momenta, list(gradients.values()))
        torch._foreach_sub_(weights, torch._foreach_mul(momenta, self.rate))

    def state(self) -> dict[str, Tensor]:
        return self.momenta
