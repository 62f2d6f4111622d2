"""A piece of work that can be sent to another process."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeAlias

import torch

from mechicl import plugins
from mechicl.errors import UserError
from mechicl.hardware import pick_device

Failures: TypeAlias = dict[str, str]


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
