"""The prompts that a run was trained on, drawn again."""

from bisect import bisect_right
from collections.abc import Iterator
from itertools import chain, count

import torch

from mechicl.errors import NotApplicable
from mechicl.store.run import Run
from mechicl.tasks import Prompts
from mechicl.training.batches import Batches


def training_batches(run: Run, *, exact: bool = True, unseen: bool = False) -> Iterator[Prompts]:
    """The run's batches from the last back to the first, then those that it would have seen next.

    `unseen` gives only the latter. Each device has its own generator.
    Without `exact`, the CPU's stands in for one that is absent.
    """
    spec, rows, set_ups = run.spec, run.metric_rows(), run.record["environments"]
    here = {"cpu": True, "cuda": torch.cuda.is_available(), "mps": torch.mps.is_available()}
    devices = [set_up["device"] if here[set_up["device"]] else None for set_up in set_ups]
    if exact and not (devices and all(devices)):
        reason = (
            "drew its prompts on a kind of device that is absent" if devices else "was imported"
        )
        raise NotApplicable(f"{run.name} {reason}, so its training sequences cannot be redrawn.")
    starts, ends = [set_up["from_step"] for set_up in set_ups], [row["step"] for row in rows]
    first = run.record["first_batch"]
    sources = {name: Batches(spec, torch.device(name or "cpu"), first) for name in (*devices, None)}
    for step in chain(reversed(range(0 if unseen else run.step)), count(run.step)):
        promotions = rows[min(bisect_right(ends, step), len(rows) - 1)]["promotions"] if rows else 0
        stage = spec.curriculum.stage(spec.task, step, spec.steps, promotions)
        device = devices[bisect_right(starts, step) - 1] if devices else None
        yield sources[device].at(step, stage)
