"""Tasks of your own, each with its own loss.

mechicl train --plugin examples/own_task.py --set task=outliers --out runs/outliers
mechicl train --plugin examples/own_task.py --set task=cycles --out runs/cycles
"""

import torch

from mechicl.tasks import Objective, Suite, SymbolTask, Task, Test


class AbsoluteError(Objective):
    name = "absolute error"

    def loss(self, predictions, targets):  # [..., point, y_dim] -> [..., point]
        return (predictions - targets).abs().mean(-1)


def more_outliers(task, longest):
    return [Test(f"{share:.0%} outliers", task.replace(share=share)) for share in (0.2, 0.4)]


class Outliers(Task):
    """Lines through the origin, with a share of the labels replaced by noise."""

    suites = Task.suites | {"outliers": Suite("more outliers", more_outliers)}

    share: float = 0.1  # fields become keys, such as task.share

    @property
    def objective(self):
        return AbsoluteError()

    def draw(self, batch, points, rng):
        def normal(*shape):
            return torch.randn(shape, generator=rng, device=rng.device)

        xs = normal(batch, points, self.dim)
        ys = xs @ normal(batch, self.dim, 1)
        is_outlier = torch.rand(ys.shape, generator=rng, device=rng.device) < self.share
        return xs, torch.where(is_outlier, 5 * normal(*ys.shape), ys)


class Cycles(SymbolTask):
    """The symbols in a random order, over and over. The loss is cross-entropy."""

    symbols: int = 8

    def sequences(self, batch, length, rng):
        order = torch.rand(batch, self.symbols, generator=rng, device=rng.device).argsort(1)
        return order[:, torch.arange(length, device=rng.device) % self.symbols]
