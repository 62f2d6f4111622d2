"""A step on tensors that never move or change shape, as a CUDA graph and a stack need."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from mechicl.model import Model
from mechicl.seeding import Stream, generator
from mechicl.tasks import Prompts
from mechicl.training.spec import RunSpec
from mechicl.training.step import Step
from mechicl.training.trainer import Trainer


class PaddedStep(Step):
    """Short prompts are padded and masked, so that one shape serves every stage of a curriculum.

    It has a member for each of `specs`, and a `model` that belongs to no run. It can therefore be
    compiled, captured and tried out at no risk, before it adopts the runs' trainers.
    """

    def __init__(
        self, specs: Sequence[RunSpec], model: Model, stacked: dict[str, Tensor] | None = None
    ) -> None:
        spec = specs[0]
        super().__init__(model, spec, stacked)
        self.specs = specs
        example = spec.task.sample(spec.batch_size, generator(Stream.FIXED, "padding"))
        self.xs, self.ys = (
            torch.zeros(*self.members, *part.shape, dtype=part.dtype, device=model.device)
            for part in (example.xs, example.ys)
        )
        self.lengths: list[int] = []
        self.targets: list[Tensor] = []
        self.replay: Callable[[], None] | None = None

    def share(self, member: int, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """One member's part of this step's state or gradients, as views."""
        return tensors

    def adopt(self, trainers: Sequence[Trainer]) -> None:
        """Each trainer's state becomes a view of this step's, so it logs and saves as if alone."""
        self.xs.zero_()
        self.ys.zero_()
        for member, trainer in enumerate(trainers):
            own = trainer.optimise.state()
            own |= {f"model.{name}": weight for name, weight in trainer.optimise.weights.items()}
            for name, view in self.share(member, self.state()).items():
                view.copy_(own[name].detach())
                own[name].data = view

    def take(self, batches: Sequence[Prompts], rate: float) -> None:
        self.rate.fill_(rate)
        self.load(batches)
        if self.replay:
            self.replay()
        else:
            self.run()

    def load(self, batches: Sequence[Prompts]) -> None:
        """A batch for each member. Short prompts leave old points, which the loss masks out."""
        lengths = [batch.xs.shape[1] for batch in batches]
        if lengths != self.lengths:
            self.lengths, self.targets = lengths, []
            for member, points in enumerate(lengths):
                own = self.share(member, {"xs": self.xs, "ys": self.ys, "active": self.active})
                self.targets += [own["xs"][:, :points], own["ys"][:, :points]]
                own["active"].zero_()
                own["active"][:points].fill_(1)
        parts = [part for batch in batches for part in (batch.xs, batch.ys)]
        torch._foreach_copy_(self.targets, parts)

    def run(self) -> None:
        self(self.xs, self.ys)
