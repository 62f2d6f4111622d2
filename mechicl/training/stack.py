"""Several models of one shape trained as one, since a small model alone leaves a GPU idle."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.func import functional_call, vmap
from torch.nn.attention import SDPBackend, sdpa_kernel

from mechicl.model.tokens import X_TOKENS
from mechicl.training.spec import RunSpec
from mechicl.training.step import GRADIENT_LIMIT, PaddedStep
from mechicl.training.trainer import Trainer


def stack_key(spec: RunSpec) -> object:
    """Runs with equal keys can be stacked. Seeds, curricula and what the task draws may differ."""
    own = {"seed", "task", "curriculum", "start_from"}
    shared = tuple(value for key, value in spec if key not in own)
    return shared, spec.task.dim, spec.task.y_dim, spec.task.points


class Stack(PaddedStep):
    """Each trainer's state becomes a view of the stack's, so it logs and saves as if alone."""

    def __init__(self, trainers: Sequence[Trainer], eager: bool = False) -> None:
        self.trainers, first = trainers, trainers[0]
        weights = {
            name: weight.new_empty(len(trainers), *weight.shape).requires_grad_()
            for name, weight in first.optimise.weights.items()
        }
        super().__init__(first.model, first.spec, weights, eager)
        for index, trainer in enumerate(trainers):
            own = trainer.optimise.state()
            own |= {f"model.{name}": weight for name, weight in trainer.optimise.weights.items()}
            for name, stacked in self.state().items():
                # Adam's step count is shared, and Muon's first axis counts matrices.
                view = (
                    stacked.select(int(name.startswith("muon")), index) if stacked.ndim else stacked
                )
                own[name].data = view.copy_(own[name].detach())

    def predict(self, tokens: Tensor) -> Tensor:
        def one(weights: dict[str, Tensor], own: Tensor) -> Tensor:
            return functional_call(
                self.model, weights, (own,), {"rows": X_TOKENS, "bf16": self.bf16}
            )

        # Under vmap, fused attention cannot tell that a backward pass follows, which then fails.
        with sdpa_kernel(SDPBackend.MATH):
            return vmap(one)(self.weights, tokens)

    def clip(self) -> None:
        gradients = [weight.grad for weight in self.weights.values() if weight.grad is not None]
        norms = torch.cat([gradient.flatten(1) for gradient in gradients], dim=1).norm(dim=1)
        factors = (GRADIENT_LIMIT / (norms + 1e-6)).clamp(max=1)
        for gradient in gradients:
            gradient.movedim(0, -1).mul_(factors)

    def update(self) -> None:
        # A member that diverged stops counting steps, and its slice is ignored from then on.
        self.rate.fill_(max(self.trainers, key=lambda trainer: trainer.step).rate)
        batches = [trainer.batch() for trainer in self.trainers]
        self.load([(batch.xs, batch.ys) for batch in batches])
        self.run()
