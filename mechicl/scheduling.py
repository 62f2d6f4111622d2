"""Running many jobs: in worker processes on this machine, or as a Slurm job array."""

import multiprocessing
import queue
import shutil
import signal
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Annotated, Any, TypeAlias

import pandas as pd
import torch
from pydantic import Field, NonNegativeInt, PositiveInt

from mechicl import plugins
from mechicl.errors import UserError
from mechicl.hardware import pick_device
from mechicl.progress import Progress
from mechicl.store.fit import existing_run, fit_together
from mechicl.store.run import checksum
from mechicl.training import RunSpec
from mechicl.training.stack import stack_key
from mechicl.values import Value

Failures: TypeAlias = dict[str, str]
# A stack holds at most this many models, and this many activations (4 GiB in float32).
STACK_MODELS, STACK_NUMBERS = 32, 2**30
_Word = Annotated[str, Field(pattern=r"^[\w.,:&|*=+-]+$")]


class Slurm(Value):
    """`minutes` is one allocation's limit. A job that meets it saves, and is requeued."""

    partition: _Word | None = None
    account: _Word | None = None
    qos: _Word | None = None
    constraint: _Word | None = None
    gpus: NonNegativeInt = 0
    cpus: PositiveInt = 1
    memory_gb: PositiveInt | None = None
    minutes: PositiveInt = 240
    at_once: PositiveInt = 64


@dataclass(frozen=True)
class Job:
    """`work` takes a device, and returns the failures among `names`. It must be picklable."""

    names: tuple[str, ...]
    work: Callable[[torch.device], Failures]
    plugin_files: tuple[Path, ...] = field(default_factory=lambda: tuple(plugins.LOADED))

    def __call__(self, device: str | None = None, threads: int | None = None) -> Failures:
        try:
            if threads:
                torch.set_num_threads(threads)
            for path in self.plugin_files:
                plugins.load(path)
            return self.work(pick_device(device))
        except Exception as error:
            return self.failed(
                str(error) if isinstance(error, UserError) else f"{type(error).__name__}: {error}"
            )

    def failed(self, reason: str) -> Failures:
        return dict.fromkeys(self.names, reason)

    def checkpoint(self, *arguments: Any) -> Any:
        """submitit's hook for pre-emption and time-outs. The run's folder holds all the state."""
        from submitit.helpers import DelayedSubmission

        return DelayedSubmission(self, *arguments)


@dataclass(frozen=True)
class Scheduler:
    """`folder` is where runs and Slurm's logs go."""

    folder: Path
    workers: int | None = None
    device: str | None = None
    slurm: Slurm | None = None

    @property
    def on_gpu(self) -> bool:
        return self.slurm.gpus > 0 if self.slurm else pick_device(self.device).type == "cuda"

    @property
    def slots(self) -> list[str]:
        """The device of each worker."""
        device = str(pick_device(self.device))
        devices = (
            [f"cuda:{i}" for i in range(torch.cuda.device_count())]
            if device == "cuda"
            else [device]
        )
        count = self.workers or (torch.get_num_threads() if device == "cpu" else len(devices))
        return [devices[index % len(devices)] for index in range(count)]

    def folder_of(self, spec: RunSpec) -> Path:
        """Named by the spec, so that equal specs share a folder and train once."""
        name = f"{spec.task.function.kind}-{spec.model.layers}L{spec.model.heads}H-seed{spec.seed}"
        return self.folder.absolute() / "runs" / f"{name}-{checksum(spec.settings())[:10]}"

    def is_trained(self, spec: RunSpec) -> bool:
        with suppress(UserError):
            return bool((run := existing_run(spec, self.folder_of(spec))) and run.finished)
        return False

    def plan(self, specs: Sequence[RunSpec]) -> tuple[pd.DataFrame, float]:
        """The distinct runs, and a rough number of minutes for those still to train."""
        rows = [
            {"run": folder.name, "task": spec.task.describe(), "width": spec.model.width}
            | {"steps": spec.steps, "trained": self.is_trained(spec)}
            | {"estimated_minutes": _estimated_seconds(spec, self.on_gpu) / 60}
            for folder, spec in {self.folder_of(spec): spec for spec in specs}.items()
        ]
        table = pd.DataFrame(
            rows, columns=["run", "task", "width", "steps", "trained", "estimated_minutes"]
        )
        left = table["estimated_minutes"][~table["trained"].astype(bool)].tolist()
        return table, max(
            [sum(left) / (self.slurm.at_once if self.slurm else len(self.slots)), *left]
        )

    def train(self, specs: Sequence[RunSpec]) -> Failures:
        """Train what is not yet finished, longest first. Failures are by folder."""
        stacks: dict[object, dict[Path, RunSpec]] = defaultdict(dict)
        for spec in sorted(specs, key=training_flops, reverse=True):
            if not self.is_trained(spec):
                stacks[stack_key(spec)][self.folder_of(spec)] = spec
        jobs = []
        for stack in stacks.values():
            members, spec = list(stack.items()), next(iter(stack.values()))
            numbers = spec.batch_size * spec.model.layers * spec.model.activations(spec.task.points)
            size = max(1, min(STACK_MODELS, STACK_NUMBERS // numbers)) if self.on_gpu else 1
            for start in range(0, len(members), size):
                dumps = {str(folder): each.dump() for folder, each in members[start : start + size]}
                jobs.append(Job(tuple(dumps), partial(_train, dumps)))
        return self.run("Training", jobs)

    def run(self, title: str, jobs: Sequence[Job]) -> Failures:
        with Progress(title, len(jobs)) as progress:
            if self.slurm and jobs:
                results = _on_slurm(jobs, self.slurm, self.folder, progress)
            elif len(jobs) <= 1 or (len(self.slots) == 1 and not self.on_gpu):
                results = [job(self.slots[0]) for job in progress.over(jobs)]
            else:
                results = _in_workers(jobs, self.slots, progress)
        return {name: reason for failures in results for name, reason in failures.items()}


def training_flops(spec: RunSpec) -> float:
    tokens, shape = 2 * spec.task.points, spec.model
    attention = 2 * shape.layers * tokens * shape.heads * shape.d_head * shape.has_attention
    return 6.0 * spec.steps * spec.batch_size * tokens * (shape.block_weights() + attention)


def _estimated_seconds(spec: RunSpec, on_gpu: bool) -> float:
    """The CPU's rate is that of one core with bf16 units. The GPU's is a guess."""
    rate, overhead = (5e13, 1e-3) if on_gpu else (1.3e11, 2e-3)
    return (training_flops(spec) / rate + overhead * spec.steps) * (
        2 if spec.recipe == "paper" else 1
    )


def _train(dumps: Mapping[str, Any], device: torch.device) -> Failures:
    parent = multiprocessing.parent_process()

    def stop_if_orphaned(_: object) -> None:
        # Otherwise a killed command's workers would keep its runs locked.
        if parent and not parent.is_alive():
            signal.raise_signal(signal.SIGTERM)

    specs = {Path(folder): RunSpec.parse(dump) for folder, dump in dumps.items()}
    return {
        str(folder): str(e) for folder, e in fit_together(specs, device, stop_if_orphaned).items()
    }


def _in_workers(jobs: Sequence[Job], slots: list[str], progress: Progress) -> list[Failures]:
    # A process for each job, so that a crash costs one job. Forking saves the imports, but is
    # safe only without CUDA.
    context: Any = multiprocessing.get_context("spawn")
    if sys.platform == "linux" and slots[0] == "cpu":
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload([__name__])
    free: queue.SimpleQueue[str] = queue.SimpleQueue()
    for slot in slots:
        free.put(slot)
    threads = max(1, torch.get_num_threads() // len(slots))

    def supervise(job: Job) -> Failures:
        slot = free.get()
        try:
            with ProcessPoolExecutor(1, context) as worker:
                return worker.submit(job, slot, threads).result()
        except BrokenProcessPool:
            return job.failed("Its process died, perhaps for lack of memory.")
        finally:
            free.put(slot)

    pool = ThreadPoolExecutor(len(slots))
    try:
        futures = [pool.submit(supervise, job) for job in jobs]
        return [future.result() for future in progress.over(as_completed(futures))]
    finally:
        pool.shutdown(cancel_futures=True)


def _on_slurm(
    jobs: Sequence[Job], slurm: Slurm, folder: Path, progress: Progress
) -> list[Failures]:
    try:
        import submitit
    except ImportError:
        raise UserError("Slurm needs submitit: install mechicl with its `slurm` extra.") from None
    if not shutil.which("sbatch"):
        raise UserError("There is no sbatch here. Run this on a Slurm cluster's login node.")
    executor = submitit.SlurmExecutor(folder / "slurm", max_num_timeout=100)
    settings = {key: getattr(slurm, key) for key in ("partition", "account", "qos", "constraint")}
    settings |= {
        "time": slurm.minutes,
        "cpus_per_task": slurm.cpus,
        "array_parallelism": slurm.at_once,
    }
    settings |= {
        "gpus_per_node": slurm.gpus or None,
        "mem": slurm.memory_gb and f"{slurm.memory_gb}G",
    }
    executor.update_parameters(
        job_name="mechicl",
        additional_parameters={"requeue": True},
        **{key: value for key, value in settings.items() if value is not None},
    )
    try:
        submitted = _submit(executor, jobs, slurm.cpus)
    except submitit.core.utils.FailedJobError as error:
        raise UserError(f"Slurm refused the jobs: {error}") from None
    array = submitted[0].job_id.partition("_")[0]
    try:
        # Not every cluster has the sacct that submitit's own waiting needs.
        delay = 0.5
        while waiting := _in_queue(array):
            progress.update(len(jobs) - waiting)
            time.sleep(delay := min(30.0, 1.1 * delay))
    except KeyboardInterrupt:
        subprocess.run(["scancel", array], check=False)
        raise
    return [
        each.result()
        if each.paths.result_pickle.exists()
        else job.failed(f"Its job ended early: see {each.paths.stderr}.")
        for job, each in zip(jobs, submitted, strict=True)
    ]


def _in_queue(array: str) -> int:
    """How many of the array's jobs are waiting or running. A busy controller gets five minutes."""
    for _ in range(30):
        command = ["squeue", "--me", "--noheader", "--array", "--format=%F"]
        reply = subprocess.run(command, capture_output=True, text=True, check=False)
        if not reply.returncode:
            return reply.stdout.split().count(array)
        time.sleep(10)
    raise UserError(f"squeue keeps failing, and job {array} may still run: {reply.stderr.strip()}")


def _submit(executor: Any, jobs: Sequence[Job], threads: int) -> list[Any]:
    with executor.batch():
        return [executor.submit(job, None, threads) for job in jobs]
