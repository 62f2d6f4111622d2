"""What a circuit is judged by: one number for each prompt's last prediction. More is better."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, TypeAlias

from jaxtyping import Float
from torch import Tensor

from mechicl.errors import NotApplicable, UserError, look_up
from mechicl.hooks.edges import LastOutputs
from mechicl.probes.causal.contrasts import Contrast
from mechicl.tasks.objectives import CrossEntropy, Objective

MetricName: TypeAlias = Literal[
    "divergence", "loss", "recovered", "probability", "logit-difference"
]
# From the last predictions and their labels, to a number for each prompt.
OwnMetric: TypeAlias = Callable[[Tensor, Tensor], Tensor]
Values: TypeAlias = Float[Tensor, " batch"]


@dataclass(frozen=True)
class Judge:
    """The metrics of one batch. `whole` and `empty` are the outputs with all edges and none."""

    objective: Objective
    contrast: Contrast
    whole: LastOutputs
    empty: LastOutputs

    def __call__(self, metric: MetricName | OwnMetric, outputs: LastOutputs) -> Values:
        predictions = self._finished(outputs)
        if not callable(metric):
            return look_up("metric", metric, _METRICS)(self, predictions)
        values = metric(predictions, self.contrast.answers)
        if not isinstance(values, Tensor) or values.shape != (len(outputs),):
            got = list(values.shape) if isinstance(values, Tensor) else repr(values)
            raise UserError(f"A metric must return one number for each prompt, and gave {got}.")
        return values.to(outputs.dtype)

    def _finished(self, outputs: LastOutputs) -> LastOutputs:
        return self.objective.finish(outputs[:, None])[:, 0]

    def divergence(self, predictions: LastOutputs) -> Values:
        whole = self._finished(self.whole)
        if isinstance(self.objective, CrossEntropy):
            return -(whole.exp() * (whole - predictions)).sum(-1)
        return -(whole - predictions).square().mean(-1)

    def loss(self, predictions: LastOutputs) -> Values:
        return -self.objective.loss(predictions[:, None], self.contrast.answers[:, None])[:, 0]

    def recovered(self, predictions: LastOutputs) -> Values:
        gap = self._finished(self.whole) - self._finished(self.empty)
        if isinstance(self.objective, CrossEntropy):
            gap = gap - gap.mean(-1, keepdim=True)  # probabilities are blind to a common shift
        return (predictions * gap).mean(-1)

    def probability(self, predictions: LastOutputs) -> Values:
        return self._at(predictions, self.contrast.answers).exp()

    def logit_difference(self, predictions: LastOutputs) -> Values:
        answers, rivals = self.contrast.answers, self.contrast.rivals
        return self._at(predictions, answers) - self._at(predictions, rivals)

    def _at(self, predictions: LastOutputs, symbols: Tensor) -> Values:
        if not isinstance(self.objective, CrossEntropy):
            raise NotApplicable(
                "That metric needs a model of symbols or text. Use divergence, loss or recovered."
            )
        return predictions.gather(-1, symbols[:, None])[:, 0]


_METRICS = {
    "divergence": Judge.divergence,
    "loss": Judge.loss,
    "recovered": Judge.recovered,
    "probability": Judge.probability,
    "logit-difference": Judge.logit_difference,
}
