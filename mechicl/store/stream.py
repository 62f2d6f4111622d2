"""The prompts that a run was trained on, drawn again. Those of its ancestors count as its own."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator
from itertools import count

import torch

from mechicl.errors import NotApplicable
from mechicl.store.run import Run
from mechicl.tasks import Prompts, Task
from mechicl.training.batches import Batches


def lineage(run: Run) -> Iterator[Run]:
    """The run, the one that it started from, and so on."""
    yield run
    while run.record["parent"]:
        parent = run.parent()
        if not parent or _position(parent) != run.record["first_batch"]:
            raise NotApplicable(
                f"{run.name} started from {run.spec.start_from}, which is no longer there or holds "
                "another run, so its training sequences cannot all be redrawn."
            )
        run = parent
        yield run


def sequences_seen(run: Run) -> int:
    return sum(each.step * each.spec.batch_size for each in lineage(run))


def training_batches(run: Run, *, exact: bool = True, unseen: bool = False) -> Iterator[Prompts]:
    """The run's batches from the last back to the first, then those that it would have seen next.

    `unseen` gives only batches from beyond its end, as many from each ancestor's task as it saw.
    Each device has its own generator. Without `exact`, the CPU's stands in for one that is absent.
    """
    return (batch for _, batch in batches_with_tasks(run, exact=exact, unseen=unseen))


def batches_with_tasks(
    run: Run, *, exact: bool = True, unseen: bool = False
) -> Iterator[tuple[Task, Prompts]]:
    """`training_batches`, each with the task that drew it."""
    position = _position(run)
    for each in lineage(run):
        if unseen:
            start = position - each.record["first_batch"]
            yield from _redraw(each, range(start, start + each.step), exact)
            position += each.step
        else:
            yield from _redraw(each, reversed(range(each.step)), exact)
    yield from _redraw(run, count(position - run.record["first_batch"]), exact)


def _position(run: Run) -> int:
    """How far along the stream of batches it has come."""
    return run.record["first_batch"] + run.step


def _redraw(run: Run, steps: Iterable[int], exact: bool) -> Iterator[tuple[Task, Prompts]]:
    spec, rows, set_ups = run.spec, run.metric_rows(), run.record["environments"]
    here = {"cpu": True, "cuda": torch.cuda.is_available(), "mps": torch.mps.is_available()}
    devices = [set_up["device"] if here[set_up["device"]] else None for set_up in set_ups]
    if exact and not (devices and all(devices)):
        reason = (
            "drew its prompts on a kind of device that is absent" if devices else "was imported"
        )
        raise NotApplicable(f"{run.name} {reason}, so its training sequences cannot be redrawn.")
    if spec.task.has_users_code and not run.has_labels_of(spec.task):
        raise NotApplicable(
            f"The code of {run.name}'s task has changed, so its sequences cannot be redrawn."
        )
    starts, ends = [set_up["from_step"] for set_up in set_ups], [row["step"] for row in rows]
    first = run.record["first_batch"]
    sources = {name: Batches(spec, torch.device(name or "cpu"), first) for name in (*devices, None)}
    for step in steps:
        promotions = rows[min(bisect_right(ends, step), len(rows) - 1)]["promotions"] if rows else 0
        stage = spec.curriculum.stage(spec.task, step, spec.steps, promotions)
        device = devices[bisect_right(starts, step) - 1] if devices else None
        yield spec.task, sources[device].at(step, stage)
