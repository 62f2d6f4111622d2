"""Training into a run folder: start, resume, or find the work already done."""

import signal
import threading
import time
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import torch

from mechicl.errors import UserError
from mechicl.files import user_path
from mechicl.hardware import free_memory, pick_device
from mechicl.store.run import MANIFEST, Run, checkpoint_file, open_run, snapshot_file
from mechicl.store.writer import Writer, environment, new_record, remove_superseded, sole_writer
from mechicl.training import Diverged, RunSpec, Trainer
from mechicl.training.acceleration import CaptureFailed, choose_update
from mechicl.training.stack import stack_key
from mechicl.training.trainer import require_training_memory, training_bytes

CHECKPOINT_SECONDS = 30


OnStep: TypeAlias = Callable[[Trainer], None]
# Ctrl-C, a polite kill, and the warning that submitit asks Slurm to send before a time-out.
_SIGNALS = [
    getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR2") if hasattr(signal, name)
]


def fit(
    spec: RunSpec,
    folder: str | Path,
    device: str | torch.device | None = None,
    on_step: OnStep = lambda trainer: None,
    *,
    eager: bool = False,
) -> Run:
    folder = user_path(folder)
    for failure in fit_together({folder: spec}, pick_device(device), on_step, eager=eager).values():
        raise failure
    return Run(folder)


def fit_together(
    specs: Mapping[Path, RunSpec],
    device: torch.device,
    on_step: OnStep = lambda trainer: None,
    *,
    eager: bool = False,
) -> dict[Path, UserError]:
    """Train runs, as one stacked model where they can be. Returns the failures."""
    failures: dict[Path, UserError] = {}
    stacks: dict[object, list[_Job]] = defaultdict(list)
    with ExitStack() as claims:
        for folder, spec in specs.items():
            try:
                if job := _start(spec, folder, device, claims):
                    stacks[stack_key(spec), job.trainer.step].append(job)
            except UserError as error:
                failures[folder] = error
        for jobs in stacks.values():
            # One share is left over, for the plain step that a stack is checked against.
            size = max(1, free_memory(device) // training_bytes(jobs[0].trainer.spec) - 1)
            while jobs:
                failures |= _run_to_end(jobs[:size], on_step, eager)
                del jobs[:size]  # their trainers keep the stack's memory
    return failures


@dataclass
class _Job:
    trainer: Trainer
    writer: Writer

    def save(self) -> None:
        trainer, record = self.trainer, self.writer.record
        state = trainer.state()
        self.writer.save(
            trainer.step,
            trainer.metrics,
            checkpoint=state if trainer.step < trainer.spec.steps else None,
            snapshot=trainer.model.state_dict()
            if trainer.step in snapshot_steps(trainer.spec)
            else None,
            trained_points=max(
                trainer.trained_points, (record["parent"] or {}).get("trained_points", 0)
            ),
        )


def _start(spec: RunSpec, folder: Path, device: torch.device, claims: ExitStack) -> _Job | None:
    """A trainer where the folder left off, or None if the run is finished."""
    if (run := existing_run(spec, folder)) and run.finished:
        remove_leftovers(run)
        return None
    require_training_memory(spec, device)
    last = spec.curriculum.stage(spec.task, spec.steps - 1, spec.steps, promotions=0)
    if last != (spec.task.dim, spec.task.points):
        warnings.warn(
            f"In {spec.steps:,} steps the curriculum reaches only {last.dim} "
            f"dimensions and {last.points} points.",
            stacklevel=1,
        )
    sample = spec.task.fingerprint()
    if sample != spec.task.fingerprint():
        raise UserError("The task must draw only from the generator that it is given.")
    parent = None if run and run.record["files"] else _parent(spec)
    claims.enter_context(sole_writer(folder))
    if (run := existing_run(spec, folder)) and run.finished:
        return None  # another writer had the folder until now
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
    # A process that stopped before it saved a step had no part in the run.
    earlier = [each for each in record["environments"] if each["from_step"] < trainer.step]
    job = _Job(trainer, Writer(folder, record | {"environments": [*earlier, set_up]}))
    if not record["files"]:
        job.save()
    return job


def existing_run(spec: RunSpec, folder: Path) -> Run | None:
    """The run in `folder`, if there is one. It must be the run that `spec` describes.

    Another spec's run that never saved a step holds no work, and counts as none. This only reads.
    """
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
    if not differences and not run.has_labels_of(spec.task):
        differences = ["the code of its task has changed since"]
    if not differences and run.record["parent"] and Path(spec.start_from or "", MANIFEST).exists():
        source = Run(spec.start_from or "")
        if run.record["parent"]["weights"] not in source.record["files"].values():
            differences = [f"{source.name} had other weights when it started from them"]
    if differences and run.step == 0 and not run.record.get("imported"):
        return None
    if differences:
        raise UserError(
            f"{folder} holds a run with a different spec: {'; '.join(differences)}. Choose another "
            f"folder with --out. To train on from a finished run, add --set start_from={folder}."
        )
    return run


def remove_leftovers(finished: Run) -> None:
    """A kill just after a run's last save leaves its checkpoint behind."""
    with suppress(OSError):  # the folder may be read-only
        remove_superseded(finished.folder, finished.record)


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


def _run_to_end(jobs: list[_Job], on_step: OnStep, eager: bool) -> dict[Path, UserError]:
    spec, step = jobs[0].trainer.spec, jobs[0].trainer.step
    snapshots = snapshot_steps(spec)
    failures: dict[Path, UserError] = {}
    try:
        # Signals are not yet held back, so Ctrl-C stops a compilation at once.
        update, acceleration = choose_update([job.trainer for job in jobs], eager)
    except CaptureFailed as error:
        return {job.writer.folder: error for job in jobs}
    for job in jobs:
        job.writer.record["environments"][-1]["acceleration"] = acceleration

    def each_job(action: Callable[[_Job], None]) -> None:
        for job in jobs.copy():
            try:
                action(job)
            except Diverged as error:
                jobs.remove(job)
                failures[job.writer.folder] = Diverged(
                    f"{error} The last good checkpoint, at step {job.writer.record['step']}, is "
                    f"kept in {job.writer.folder}. Try a lower learning_rate in a new folder."
                )

    def count(job: _Job) -> None:
        job.trainer.count_step()
        on_step(job.trainer)

    while jobs and step < spec.steps:
        # Each pass of the outer loop ends in a save, which a signal only brings forward.
        with _deferred_signals() as received:
            deadline, due = time.monotonic() + CHECKPOINT_SECONDS, False
            while jobs and not due:
                update()
                each_job(count)
                step += 1
                due = (
                    step % spec.checkpoint_every == 0
                    if spec.checkpoint_every
                    else time.monotonic() > deadline
                )
                due = due or step in snapshots or bool(received)
            each_job(_Job.save)
    return failures


@contextmanager
def _deferred_signals() -> Iterator[list[int]]:
    """Hold signals back until the block ends, then act on them as usual."""
    received: list[int] = []
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in _SIGNALS:
                previous = signal.signal(number, lambda caught, _: received.append(caught))
                stack.callback(signal.signal, number, previous)
        yield received
    for number in dict.fromkeys(received):
        signal.raise_signal(number)
