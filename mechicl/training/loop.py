"""The training loop. It knows nothing of files: saving, progress and logging are callbacks."""

import time
from collections.abc import Callable, Sequence

from mechicl.errors import UserError
from mechicl.training.acceleration import CaptureFailed, accelerate
from mechicl.training.callbacks import Callback, Status
from mechicl.training.signals import HeldSignals
from mechicl.training.trainer import Diverged, Trainer

CHECKPOINT_SECONDS = 30


def train(
    trainers: Sequence[Trainer],
    save: Callable[[Trainer], None],
    callbacks: Sequence[Callback] = (),
    *,
    eager: bool = False,
) -> dict[Trainer, UserError]:
    """Train runs of one `stack_key` from one step to their end. Returns those that failed."""
    spec, snapshots = trainers[0].spec, trainers[0].spec.snapshot_steps()
    failures: dict[Trainer, UserError] = {}
    try:
        # Signals are not yet held back, so Ctrl-C stops a compilation at once.
        take_step = accelerate(trainers, eager)
    except CaptureFailed as error:
        return dict.fromkeys(trainers, error)

    last_save = time.monotonic()
    with HeldSignals() as signals:
        for step in range(trainers[0].step + 1, spec.steps + 1):
            # The forward pass, the backward pass and the update, which step.py spells out.
            rate = spec.rate_at(step - 1)
            take_step([trainer.batch() for trainer in trainers], rate)

            # Count the step, which at times adds a row to the log, and tell the callbacks.
            for trainer in trainers:
                if trainer in failures:
                    continue  # it keeps its place in the stack, where it harms no other
                try:
                    trainer.count_step()
                except Diverged as error:
                    failures[trainer] = error
                    continue
                for callback in callbacks:
                    callback(Status(step, trainer.model, trainer.log, rate, trainer.spec))

            # All save at the same step, so that they can be stacked again when they resume.
            if spec.checkpoint_every:
                checkpoint_due = step % spec.checkpoint_every == 0
            else:
                checkpoint_due = time.monotonic() - last_save > CHECKPOINT_SECONDS
            if checkpoint_due or step in snapshots or signals.received:
                for trainer in trainers:
                    try:
                        if trainer not in failures:
                            save(trainer)
                    except Diverged as error:
                        failures[trainer] = error
                last_save = time.monotonic()
                signals.deliver()

            if len(failures) == len(trainers):
                break
    return failures
