"""Jobs as a Slurm job array, through submitit."""

import shutil
import subprocess
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, NonNegativeInt, PositiveInt

from mechicl.errors import UserError
from mechicl.progress import Progress
from mechicl.scheduling.job import Failures, Job
from mechicl.values import Value

_Word = Annotated[str, Field(pattern=r"^[\w.,:&|*=+-]+$", coerce_numbers_to_str=True)]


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


def on_slurm(jobs: Sequence[Job], slurm: Slurm, folder: Path, progress: Progress) -> list[Failures]:
    # The path goes into the script's comments, which a line break ends and where Slurm expands %.
    if not (path := str(folder.resolve())).isprintable() or "%" in path:
        raise UserError(f"Slurm cannot take {path!r}. Choose a folder with no % or line break.")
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
