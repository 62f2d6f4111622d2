"""Training into a run folder: start, resume, or find the work already done."""

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch

from mechicl.errors import UserError
from mechicl.hardware import pick_device
from mechicl.seeding import Stream, generator
from mechicl.store.run import MANIFEST, Run, checkpoint_file, open_run, snapshot_file
from mechicl.store.writer import Writer, environment, new_record, sole_writer
from mechicl.tasks import Task
from mechicl.training import Diverged, RunSpec, Trainer
from mechicl.training.trainer import require_training_memory

CHECKPOINT_SECONDS = 30


def fit(
    spec: RunSpec,
    folder: str | Path,
    device: str | torch.device | None = None,
    on_step: Callable[[Trainer], None] = lambda trainer: None,
) -> Run:
    folder, device = Path(folder).expanduser(), pick_device(device)
    if (run := existing_run(spec, folder)) and run.finished:
        return run
    require_training_memory(spec, device)
    sample = _task_sample(spec.task)
    parent = None if run and run.record["files"] else _parent(spec)
    with sole_writer(folder):
        run = existing_run(spec, folder)  # another writer may have had the folder until now
        if run and run.finished:
            return run
        record = run.record if run else new_record(spec, task_sample=sample)
        if parent:
            # The parent's batches are skipped, so that a longer run sees fresh data.
            record["first_batch"] = parent.record["first_batch"] + parent.step
            record["parent"] = {
                "weights": parent.record["files"][snapshot_file(parent.step)],
                "trained_points": parent.record["trained_points"][str(parent.step)],
            }
        trainer = Trainer(spec, device, record["first_batch"])
        if run and record["files"]:
            trainer.restore(run.tensors(checkpoint_file(run.step)), run.step, run.metric_rows())
        elif parent:
            trainer.model.load_state_dict(parent.model().state_dict())
        set_up = environment(device, trainer.step, trainer.optimise.bf16)
        writer = Writer(folder, record | {"environments": [*record["environments"], set_up]})
        try:
            _run_to_end(trainer, writer, on_step)
        except Diverged as error:
            raise Diverged(
                f"{error} The last good checkpoint, at step {writer.record['step']}, is kept in "
                f"{folder}. Try a lower learning_rate in a new folder."
            ) from None
    return Run(folder)


def existing_run(spec: RunSpec, folder: Path) -> Run | None:
    """The run in `folder`, if there is one. It must be the run that `spec` describes."""
    if not (folder / MANIFEST).exists():
        return None
    run = open_run(folder)
    stored, wanted = run.spec.settings(), spec.settings()
    differences = [
        f"{key} is {stored.get(key)!r} there and {wanted.get(key)!r} here"
        for key in stored | wanted
        if stored.get(key) != wanted.get(key)
    ]
    if run.record.get("imported"):
        differences = ["it was imported"]
    if not differences and not np.allclose(
        run.record["task_sample"], _task_sample(spec.task), rtol=1e-3, atol=1e-4
    ):
        differences = ["the code of its task has changed since"]
    if differences:
        raise UserError(
            f"{folder} holds a run with a different spec: {'; '.join(differences)}. Choose another "
            f"folder with --out. To train on from a finished run, add --set start_from={folder}."
        )
    return run


def _task_sample(task: Task) -> list[float]:
    """A few labels that stand for the task's code, which a spec cannot describe."""
    ys = task.sample(8, generator(Stream.FIXED, "task sample")).ys
    if not ys.isfinite().all():
        raise UserError("The task gives labels that are not finite.")
    return ys[:, -1, 0].tolist()


def _parent(spec: RunSpec) -> Run | None:
    if spec.start_from is None:
        return None
    parent = open_run(spec.start_from)

    def shape(of: RunSpec) -> dict[str, Any]:
        sizes = {"task.dim": of.task.dim, "label width": of.task.y_dim}
        model = of.model.dump() | {"max_points": of.model.capacity(of.task)}
        return sizes | {f"model.{key}": value for key, value in model.items()}

    for key, value in shape(parent.spec).items():
        if shape(spec)[key] != value:
            raise UserError(f"start_from needs the same {key} as {parent.name}, {value!r}.")
    parent.model()  # refuses an unfinished run
    return parent


def snapshot_steps(spec: RunSpec) -> set[int]:
    """The last step, and as far as `snapshots` allows the first and a log-spaced series."""
    first = max(1, spec.steps // 100)
    series = np.geomspace(spec.steps, first, max(1, spec.snapshots - 1)).round().astype(int)
    return set(series.tolist()) | ({0} if spec.snapshots > 1 else set())


def _run_to_end(trainer: Trainer, writer: Writer, on_step: Callable[[Trainer], None]) -> None:
    spec, snapshots = trainer.spec, snapshot_steps(trainer.spec)
    inherited = (writer.record["parent"] or {}).get("trained_points", 0)

    def save(points: int) -> float:
        state = trainer.state()
        writer.save(
            trainer.step,
            trainer.metrics,
            checkpoint=state if trainer.step < spec.steps else None,
            snapshot=trainer.model.state_dict() if trainer.step in snapshots else None,
            trained_points=max(inherited, points),
        )
        return time.monotonic()

    saved_at = time.monotonic() if writer.record["files"] else save(0)
    while trainer.step < spec.steps:
        # Each pass of the outer loop ends in a save, which a signal only brings forward.
        with _deferred_signals() as received:
            due = False
            while not (due or received):
                points = trainer.stage.points
                trainer.advance()
                on_step(trainer)
                if spec.checkpoint_every:
                    due = trainer.step % spec.checkpoint_every == 0
                else:
                    due = time.monotonic() - saved_at > CHECKPOINT_SECONDS
                due |= trainer.step in snapshots
            if trainer.step > writer.record["step"]:
                saved_at = save(points)


@contextmanager
def _deferred_signals() -> Iterator[list[int]]:
    """Hold Ctrl-C and SIGTERM back until the block ends, then act on them as usual."""
    received: list[int] = []
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                previous = signal.signal(number, lambda caught, _: received.append(caught))
                stack.callback(signal.signal, number, previous)
        yield received
    if received:
        signal.raise_signal(received[0])
