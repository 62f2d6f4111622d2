"""What a task asks of a prediction: the loss, further metrics, and the trivial predictor."""

from dataclasses import dataclass
from typing import ClassVar, TypeAlias

import torch
from jaxtyping import Bool, Float, Shaped
from torch import Tensor

Predictions: TypeAlias = Float[Tensor, "*batch point output"]
Targets: TypeAlias = Shaped[Tensor, "..."]
Losses: TypeAlias = Float[Tensor, "*batch point"]


class Objective:
    """A subclass defines `loss`, which training minimises and tests report as the error."""

    # How pages speak of the loss, and of the predictor that ignores its prompt.
    name: ClassVar[str] = "loss"
    trivial_name: ClassVar[str] = "predicting 0"

    def loss(self, predictions: Predictions, targets: Targets) -> Losses:
        """One number for each point, never below 0. `predictions` may have extra leading axes."""
        raise NotImplementedError(f"{type(self).__name__} must define loss(predictions, targets).")

    def metrics(self, predictions: Predictions, targets: Targets) -> dict[str, Losses]:
        """Further shares between 0 and 1, such as accuracy. Tests report each in a column."""
        return {}

    def finish(self, outputs: Predictions) -> Predictions:
        """From a model's read-out to its predictions."""
        return outputs

    def trivial(self, targets: Targets) -> Predictions:
        """Predictions that ignore the prompt. Every predictor must return this shape."""
        return torch.zeros_like(targets)

    def flaw(self, predictions: Predictions) -> tuple[Bool[Tensor, "*batch point"], str]:
        """Which predictions can have no score, and what is wrong with them."""
        return ~predictions.isfinite().all(-1), "is not finite"


@dataclass(frozen=True)
class SquaredError(Objective):
    """Squared error, averaged over a label's coordinates."""

    name: ClassVar[str] = "squared error"

    def loss(self, predictions: Predictions, targets: Targets) -> Losses:
        return (predictions - targets).square().mean(-1)


@dataclass(frozen=True)
class CrossEntropy(Objective):
    """Predictions are log-probabilities of `symbols` symbols, and targets are integers."""

    name: ClassVar[str] = "cross-entropy"
    trivial_name: ClassVar[str] = "a uniform guess"
    symbols: int

    def loss(self, predictions: Predictions, targets: Targets) -> Losses:
        chosen = targets.expand(predictions.shape[:-1])[..., None]
        return -predictions.gather(-1, chosen)[..., 0]

    def metrics(self, predictions: Predictions, targets: Targets) -> dict[str, Losses]:
        # Symbols that tie share the credit, so that a uniform guess scores its chance level.
        is_top = (predictions == predictions.amax(-1, keepdim=True)).to(predictions.dtype)
        return {"accuracy": -self.loss(is_top / is_top.sum(-1, keepdim=True), targets)}

    def finish(self, outputs: Predictions) -> Predictions:
        return outputs.log_softmax(-1)

    def trivial(self, targets: Targets) -> Predictions:
        return self.finish(torch.zeros(*targets.shape, self.symbols, device=targets.device))

    def flaw(self, predictions: Predictions) -> tuple[Bool[Tensor, "*batch point"], str]:
        sums_to_one = predictions.logsumexp(-1).abs() < 1e-3
        return ~sums_to_one, "is not the logarithms of probabilities that sum to 1"
