"""The training loop's state. It knows nothing of files."""

from math import isfinite
from typing import Any

import torch
from torch import Tensor

from mechicl.errors import UserError
from mechicl.hardware import require_memory
from mechicl.model import Transformer, initialise
from mechicl.tasks import Prompts
from mechicl.training.batches import Batches
from mechicl.training.curriculum import Stage
from mechicl.training.recipes import RECIPES
from mechicl.training.spec import RunSpec
from mechicl.training.step import Step

# A loss this many times the first step's and the zero predictor's has diverged, finite or not.
BLOW_UP = 1e4


class Diverged(UserError):
    pass


def training_flops(spec: RunSpec) -> float:
    tokens, shape = 2 * spec.task.points, spec.model
    attention = 2 * shape.layers * tokens * shape.heads * shape.d_head * shape.has_attention
    return 6.0 * spec.steps * spec.batch_size * tokens * (shape.block_weights() + attention)


def training_bytes(spec: RunSpec) -> int:
    model = spec.model
    # Weights, gradients, two moments and a checkpoint's copy; then what backward keeps.
    tables = model.width * 2 * (model.capacity(spec.task) + spec.task.dim)
    numbers = 6 * (model.block_weights() + tables)
    numbers += spec.batch_size * model.activations(spec.task)
    return 4 * numbers


def require_training_memory(spec: RunSpec, device: torch.device) -> None:
    advice = "Lower model.width, model.layers, batch_size or task.points."
    require_memory(training_bytes(spec), device, "Training this model", advice)


def initial_model(spec: RunSpec) -> Transformer:
    model = Transformer(spec.model, spec.task)
    return initialise(model, spec.seed, gpt2=not RECIPES[spec.recipe].tuned)


class Trainer:
    """`first_batch` is where in the seed's data stream step 0 reads."""

    def __init__(self, spec: RunSpec, device: torch.device, first_batch: int = 0) -> None:
        require_training_memory(spec, device)
        self.spec = spec
        self.recipe = RECIPES[spec.recipe]
        self.model = initial_model(spec).to(device)
        self.batches = Batches(spec, device, first_batch)
        self.optimise = Step(self.model, spec)
        self.step = self.promotions = self.trained_points = 0
        self.metrics: list[dict[str, Any]] = []
        # A loss-driven curriculum decides at each log line, so it needs them often.
        self.log_every = 25 if self.recipe.tuned else 100

    @property
    def stage(self) -> Stage:
        return self.spec.curriculum.stage(
            self.spec.task, self.step, self.spec.steps, self.promotions
        )

    @property
    def rate(self) -> float:
        return self.spec.learning_rate * self.recipe.rate_factor(self.step, self.spec.steps)

    def batch(self) -> Prompts:
        return self.batches.at(self.step, self.stage)

    def advance(self) -> None:
        self.update()
        self.count_step()

    def update(self) -> None:
        prompts = self.batch()
        self.optimise.rate.fill_(self.rate)
        self.optimise(prompts.xs, prompts.ys)

    def count_step(self) -> None:
        stage = self.stage
        self.step, self.trained_points = self.step + 1, stage.points
        if self.step % self.log_every == 0 or self.step in (1, self.spec.steps):
            self._log(stage)

    def _log(self, stage: Stage) -> None:
        """The only place where the host waits for the device, saving apart."""
        errors, labels = self._window()
        later = slice(len(errors) // 2, None)
        relative = float(errors[later].mean() / labels[later].mean().clamp(min=1e-30))
        row = {"step": self.step, "loss": float(errors.mean()), "late_error": relative}
        self.metrics.append(row | stage._asdict() | {"promotions": self.promotions})
        curriculum, task = self.spec.curriculum, self.spec.task
        if stage.dim < task.dim and relative < curriculum.error:
            self.promotions = stage.dim - (curriculum.dim or task.dim) + 1
        if self.recipe.tuned:
            # The first few labels cannot be predicted, and their noise would drown the rest.
            # Weights that depend only on position leave the best prediction as it was.
            weights = errors.clamp(min=1e-6 * float(errors.max()) + 1e-30).rsqrt()
            self.optimise.position_weights.fill_(float(weights[-1]))[: len(weights)] = weights
        self.optimise.totals.zero_()

    def _window(self) -> tuple[Tensor, Tensor]:
        """Mean squared error and label by position, since the last log line."""
        totals = self.optimise.totals.cpu()
        errors, labels, counts = totals[:, totals[2] > 0]
        errors, labels = errors / counts, labels / counts
        if len(errors):
            loss = float(errors.mean())
            start = self.metrics[0]["loss"] if self.metrics else loss
            if not isfinite(loss) or loss > BLOW_UP * max(start, float(labels.mean())):
                raise Diverged(f"The loss diverged by step {self.step}: it reached {loss:.3g}.")
        return errors, labels

    def state(self) -> dict[str, Tensor]:
        """What resuming needs, besides the step and the metrics. A diverged state is refused."""
        self._window()
        weights = self.model.state_dict()
        if not torch.stack([weight.isfinite().all() for weight in weights.values()]).all():
            raise Diverged(f"Training diverged by step {self.step}: a weight is not finite.")
        return self.optimise.state() | {"promotions": torch.tensor(self.promotions)}

    def restore(self, state: dict[str, Tensor], step: int, metrics: list[dict[str, Any]]) -> None:
        for name, live in self.optimise.state().items():
            live.copy_(state[name])
        self.step, self.promotions, self.metrics = step, int(state["promotions"]), metrics
