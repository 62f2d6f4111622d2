"""Wang et al.'s baseline: a model of one function class, fitted to the context."""

from math import prod, sqrt
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

import torch
from jaxtyping import Float
from pydantic import Field, PositiveFloat
from torch import Tensor
from torch.nn.functional import pad

from mechicl.errors import UserError
from mechicl.estimators.base import Estimator, Queries, earlier
from mechicl.predictor import Inputs, Labels
from mechicl.seeding import Stream, generator
from mechicl.tasks import Affine, FeatureLinear, FunctionClass, Linear, Regression, Task
from mechicl.tasks.draws import uniform
from mechicl.tasks.regression.functions import AnyFunction, Parameters


class Settings(NamedTuple):
    optimiser: type[torch.optim.Adam] | type[torch.optim.SGD]
    rate: float
    steps: int


class GradientDescent(Estimator):
    """Fits a student of the class `function` to the context by gradient descent.

    Each prompt and context length has a fresh student, which minimises mean squared error.

    `protocol="code"` is what drew the paper's figures: Adam at 5e-3, for 200 steps where the class
    is linear in its weights and 100 otherwise. `"paper"` is what its text states: SGD at 1e-3 for
    1,000 steps. Both use the whole context at each step. Every student starts from the same draw.
    """

    follows_training: ClassVar[bool] = True
    function: AnyFunction = Linear()
    protocol: Literal["code", "paper"] = "code"
    steps: Annotated[int, Field(ge=1, le=10**6)] | None = None
    rate: PositiveFloat | None = None
    seed: int = 0

    @classmethod
    def defaults_for(cls, task: Task) -> dict[str, Any]:
        return {"function": task.base_function if isinstance(task, Regression) else Affine()}

    @property
    def settings(self) -> Settings:
        """The optimiser, rate and steps in force: the protocol's, unless they are given."""
        if self.protocol == "paper":
            return Settings(torch.optim.SGD, self.rate or 1e-3, self.steps or 1000)
        steps = 200 if isinstance(self.function, FeatureLinear) else 100
        return Settings(torch.optim.Adam, self.rate or 5e-3, self.steps or steps)

    def start(self, dim: int) -> Parameters:
        """The initial student, drawn as `nn.Linear` draws its weights."""
        if getattr(type(self.function), "shapes", None) in (None, FunctionClass.shapes):
            raise UserError(
                f"Gradient descent cannot fit {self.function.kind}. Name a class with real "
                "weights, as in gradient-descent:function=linear."
            )
        rng = generator(Stream.FIXED, f"student{self.seed}")
        shapes = self.function.shapes(dim).items()
        return {name: (2 * uniform(s, rng) - 1) / sqrt(s[-1] if s else 1) for name, s in shapes}

    def footprint(self, points: int, dim: int) -> int:
        shapes = [weight.shape for weight in self.start(dim).values()]
        if isinstance(self.function, FeatureLinear):
            return points * (points + 5 * sum(map(prod, shapes)))
        return sum(4 * prod(shape) + points * max(shape, default=1) for shape in shapes) or 1

    def estimate(self, xs: Inputs, ys: Labels, queries: Queries) -> Labels:
        if ys.shape[-1] != 1:
            raise UserError("Gradient descent within a function class needs scalar labels.")
        start, function = self.start(xs.shape[-1]), self.function
        if isinstance(function, FeatureLinear):
            weights = self._linear_students(function.features(xs), ys, start["w"])
            predictions = (weights * function.features(queries)).sum(-1, keepdim=True)
            return pad(predictions[:, 1:], (0, 0, 1, 0))
        predictions = torch.zeros_like(ys)
        for k in range(1, xs.shape[1]):
            students = self._students(xs[:, :k].contiguous(), ys[:, :k, 0].to(xs), start)
            predictions[:, k] = function.apply(queries[:, k : k + 1], students)
        return predictions

    def _students(self, context: Tensor, labels: Tensor, start: Parameters) -> Parameters:
        """A student for each prompt, fitted to the whole of this context."""
        settings, (count, k) = self.settings, labels.shape
        students = {n: w.to(context).expand(count, *w.shape).clone() for n, w in start.items()}
        weights = [weight.requires_grad_() for weight in students.values()]
        optimiser = settings.optimiser(weights, lr=settings.rate, fused=True)
        for _ in range(settings.steps):
            optimiser.zero_grad()
            with torch.enable_grad():
                outputs = self.function.apply(context, students)
            # The gradient of each student's own mean squared error.
            outputs.backward((outputs.detach() - labels) * (2 / k))
            optimiser.step()
        return students

    def _linear_students(
        self, features: Float[Tensor, "batch point feature"], ys: Labels, start: Tensor
    ) -> Float[Tensor, "batch point feature"]:
        """The weights for every context length at once. Student k sees the first k points."""
        settings, sees = self.settings, earlier(features).to(features)
        shares = 2 * sees / sees.sum(-1, keepdim=True).clamp(min=1)
        weights, labels = start.to(features).expand_as(features).clone(), ys.mT.to(features)
        optimiser = settings.optimiser([weights], lr=settings.rate, fused=True)
        for _ in range(settings.steps):
            misses = (weights @ features.mT).sub_(labels)  # batch student point
            weights.grad = misses.mul_(shares) @ features
            optimiser.step()
        return weights
