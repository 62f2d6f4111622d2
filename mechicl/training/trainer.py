"""One run in training: its model, its data, its optimiser and its log."""

from math import isfinite
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from mechicl.errors import UserError
from mechicl.hardware import require_memory
from mechicl.model import Model
from mechicl.seeding import seeded_globally
from mechicl.tasks import Prompts, later_half
from mechicl.training.batches import Batches
from mechicl.training.clamped import clamped
from mechicl.training.curriculum import Stage
from mechicl.training.spec import RunSpec
from mechicl.training.step import Step
from mechicl.training.watch import watched_measures

# A loss this many times the first step's and the trivial predictor's has diverged, finite or not.
BLOW_UP = 1e4


class Diverged(UserError):
    """Training stopped because the loss blew up, or a weight is not finite."""


def training_flops(spec: RunSpec) -> float:
    """Roughly the operations of a whole run. A backward pass takes twice a forward one's."""
    return 3.0 * spec.steps * spec.batch_size * spec.model.flops(spec.task)


def training_bytes(spec: RunSpec) -> int:
    # Weights, gradients, two moments and a checkpoint's copy; then what backward keeps.
    numbers = 6 * spec.model.weight_count(spec.task)
    numbers += spec.batch_size * spec.model.activations(spec.task)
    return 4 * numbers


def require_training_memory(spec: RunSpec, device: torch.device) -> None:
    advice = "Choose a smaller model, batch_size or task.points."
    require_memory(training_bytes(spec), device, "Training this model", advice)


def initial_model(spec: RunSpec) -> Model:
    """The spec's model before training, with its clamps."""
    model = spec.model.make(spec.task, spec.seed, spec.init or "gpt2")
    return clamped(model, spec.clamp) if spec.clamp else model


class Trainer:
    """One run in training: its model, data, optimiser and log. It knows nothing of files.

    `first_batch` is where in the seed's data stream step 0 reads. `weights` are a parent's.
    """

    def __init__(
        self,
        spec: RunSpec,
        device: torch.device,
        first_batch: int = 0,
        weights: dict[str, Tensor] | None = None,
    ) -> None:
        require_training_memory(spec, device)
        self.spec = spec
        self.model = initial_model(spec).to(device)
        if weights:  # before the optimiser is built, since it may copy them
            self.model.load_state_dict(weights)
        self.batches = Batches(spec, device, first_batch)
        self.optimise = Step(self.model, spec)
        self.step = self.promotions = self.trained_points = 0
        self.log: list[dict[str, Any]] = []
        self.acceleration = "none"
        self._runs_users_code = not steps_are_own_code(spec)

    @property
    def stage(self) -> Stage:
        """The curriculum's stage for the next step."""
        return self.spec.curriculum.stage(
            self.spec.task, self.step, self.spec.steps, self.promotions
        )

    def batch(self) -> Prompts:
        """The prompts for the next step."""
        return self.batches.at(self.step, self.stage)

    def update(self, batch: Prompts, rate: float) -> None:
        """Take a plain step on the batch, at this learning rate."""
        self.optimise.rate.fill_(rate)
        if not self._runs_users_code:
            self.optimise(batch.xs, batch.ys)
            return
        # Dropout draws from the global generator. Seeded by the step, it resumes with no state.
        index = self.batches.first + self.step
        with seeded_globally(f"noise{self.spec.seed}", index, self.model.device):
            self.model.train()
            self.optimise(batch.xs, batch.ys)
            self.model.eval()

    def count_step(self) -> None:
        """Record that a step was taken, which at times adds a row to the log."""
        stage = self.stage
        self.step, self.trained_points = self.step + 1, stage.points
        if self.step % self.spec.log_every == 0 or self.step in (1, self.spec.steps):
            self._add_row(stage)

    def _add_row(self, stage: Stage) -> None:
        """The only place where the host waits for the device, saving apart."""
        losses, trivial = self._window()
        only_last = self.spec.loss_weights == "last"  # the other points are never trained
        later = slice(-1, None) if only_last else later_half(len(losses))
        relative = float(losses[later].mean() / trivial[later].mean().clamp(min=1e-30))
        row = {"step": self.step, "loss": float(losses.mean()), "late_error": relative}
        row |= watched_measures(self.model, self.spec.task, only_last)
        self.log.append(row | stage._asdict() | {"promotions": self.promotions})
        self.optimise.totals.zero_()

        curriculum, task = self.spec.curriculum, self.spec.task
        if stage.dim < task.dim and relative < curriculum.error:
            self.promotions = stage.dim - (curriculum.dim or task.dim) + 1
        if self.spec.loss_weights == "balanced":
            self._balance(losses)

    def _balance(self, losses: Float[Tensor, " point"]) -> None:
        """The first few labels cannot be predicted, and their noise would drown the rest.

        Weights that depend only on position leave the best prediction as it was.
        """
        floor = 1e-6 * float(losses.max()) + 1e-30
        weights = losses.clamp(min=floor).rsqrt()
        self.optimise.position_weights.fill_(float(weights[-1]))  # for points not yet reached
        self.optimise.position_weights[: len(weights)] = weights

    def _window(self) -> tuple[Float[Tensor, " point"], Float[Tensor, " point"]]:
        """The model's and the trivial predictor's mean loss by position, since the last row."""
        totals = self.optimise.totals.cpu()
        losses, trivial, counts = totals[:, totals[2] > 0]
        losses, trivial = losses / counts, trivial / counts
        if len(losses):
            if losses.min() < 0:
                raise UserError(f"The loss of {self.spec.task.name} must never be below 0.")
            loss = float(losses.mean())
            start = self.log[0]["loss"] if self.log else loss
            if not isfinite(loss) or loss > BLOW_UP * max(start, float(trivial.mean())):
                raise Diverged(f"The loss diverged by step {self.step}: it reached {loss:.3g}.")
        return losses, trivial

    def state(self) -> dict[str, Tensor]:
        """What resuming needs, besides the step and the log. A diverged state is refused."""
        self._window()
        if not torch.stack([weight.isfinite().all() for weight in self.model.parameters()]).all():
            raise Diverged(f"Training diverged by step {self.step}: a weight is not finite.")
        with_buffers = {f"model.{name}": t for name, t in self.model.state_dict().items()}
        return with_buffers | self.optimise.state() | {"promotions": torch.tensor(self.promotions)}

    def restore(self, state: dict[str, Tensor], step: int, log: list[dict[str, Any]]) -> None:
        """Go on from a `state` that was saved at `step`."""
        self.optimise.restore(state)
        self.step, self.promotions, self.log = step, int(state["promotions"]), log


def steps_are_own_code(spec: RunSpec) -> bool:
    """Whether a step runs none of a user's code, which may branch, draw or wait for the device.

    Only then is it stacked, compiled or captured.
    """
    parts = (spec.optimizer, spec.task.objective, spec.task.layout)
    own = all(type(part).__module__.startswith("mechicl.") for part in parts)
    return own and spec.model.accelerates
