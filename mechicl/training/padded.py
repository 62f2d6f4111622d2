"""A step on tensors that never move or change shape, as a CUDA graph and a stack need."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from mechicl.model import Transformer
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
        self, specs: Sequence[RunSpec], model: Transformer, weights: dict[str, Tensor] | None = None
    ) -> None:
        spec = specs[0]
        super().__init__(model, spec, weights)
        self.specs = specs
        self.trainers: Sequence[Trainer] = ()
        shape = (*self.members, spec.batch_size, spec.task.points)
        self.xs = torch.zeros(*shape, spec.task.dim, device=model.device)
        self.ys = torch.zeros(*shape, spec.task.y_dim, device=model.device)
        self.lengths: list[int] = []
        self.targets: list[Tensor] = []
        self.replay: Callable[[], None] | None = None

    def share(self, member: int, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """One member's part of this step's state or gradients, as views."""
        return tensors

    def adopt(self, trainers: Sequence[Trainer]) -> None:
        """Each trainer's state becomes a view of this step's, so it logs and saves as if alone."""
        self.trainers = trainers
        self.xs.zero_()
        self.ys.zero_()
        for member, trainer in enumerate(trainers):
            own = trainer.optimise.state()
            own |= {f"model.{name}": weight for name, weight in trainer.optimise.weights.items()}
            for name, view in self.share(member, self.state()).items():
                own[name].data = view.copy_(own[name].detach())

    def update(self) -> None:
        """One step of the adopted trainers."""
        # A member that diverged stops counting steps, and its slice is ignored from then on.
        rate = max(self.trainers, key=lambda trainer: trainer.step).rate
        self.take([trainer.batch() for trainer in self.trainers], rate)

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
            xs, ys = (buffer.view(-1, *buffer.shape[-3:]) for buffer in (self.xs, self.ys))
            for index, points in enumerate(lengths):
                self.targets += [xs[index, :, :points], ys[index, :, :points]]
                self.active.view(len(lengths), -1)[index].fill_(0)[:points].fill_(1)
        parts = [part for batch in batches for part in (batch.xs, batch.ys)]
        torch._foreach_copy_(self.targets, parts)

    def run(self) -> None:
        self(self.xs, self.ys)
