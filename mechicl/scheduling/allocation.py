"""A job inside a Slurm allocation: what it checks first, and when it may be requeued."""

import os
import platform
from dataclasses import dataclass, replace
from typing import Any

import torch

from mechicl.errors import UserError
from mechicl.hardware import pick_device
from mechicl.scheduling.job import Failures, Job

MAX_FRESH_STARTS = 10


@dataclass(frozen=True)
class Attempt:
    """submitit requeues it after pre-emption, but not after a time-out, which would only recur."""

    job: Job
    device: str | None
    threads: int

    def __call__(self) -> Failures:
        try:
            pick_device(self.device)
        except UserError as error:
            return self.job.failed(
                f"Its job cannot use {self.device} on {platform.node()}. {error} "
                "Check that node's driver, and that PyTorch is a build for it."
            )
        if not self.job.resumes and int(os.getenv("SLURM_RESTART_COUNT", 0)) >= MAX_FRESH_STARTS:
            return self.job.failed(
                f"Slurm interrupted it {MAX_FRESH_STARTS} times, and it cannot resume. "
                "Choose a partition or qos with less pre-emption."
            )
        return replace(self.job, work=self._work).in_own_process(self.device, self.threads)

    def _work(self, device: torch.device) -> Failures:
        from submitit.core.utils import UncompletedJobError

        try:
            return self.job.work(device)
        except UncompletedJobError:
            raise UserError(
                "It ran out of time, and was not requeued. Raise --slurm minutes=..., or give it "
                "more cpus or a GPU."
            ) from None


class ResumingAttempt(Attempt):
    def checkpoint(self) -> Any:
        """With this hook, submitit requeues after a time-out too. The run's folder is the state."""
        from submitit.helpers import DelayedSubmission

        return DelayedSubmission(self)
