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
    spec, rows = run.spec, run.metric_rows()
    sources = _sources(run, exact)
    if spec.task.has_users_code and not run.has_labels_of(spec.task):
        raise NotApplicable(
            f"The code of {run.name}'s task has changed, so its sequences cannot be redrawn."
        )
    first_steps, row_steps = list(sources), [row["step"] for row in rows]
    for step in steps:
        # A row of the log gives what held since the row before.
        next_row = min(bisect_right(row_steps, step), len(rows) - 1)
        promotions = rows[next_row]["promotions"] if rows else 0
        stage = spec.curriculum.stage(spec.task, step, spec.steps, promotions)
        source = sources[first_steps[bisect_right(first_steps, step) - 1]]
        yield spec.task, source.at(step, stage)


def _sources(run: Run, exact: bool) -> dict[int, Batches]:
    """The batches of each process that trained the run, by its first step."""
    devices = {each["from_step"]: each["device"] for each in run.record["environments"]}
    is_here = {"cpu": True, "cuda": torch.cuda.is_available(), "mps": torch.mps.is_available()}
    refusal = "so its training sequences cannot be redrawn."
    if exact and not devices:
        raise NotApplicable(f"{run.name} was imported, {refusal}")
    if exact and not all(is_here[name] for name in devices.values()):
        raise NotApplicable(
            f"{run.name} drew its prompts on a kind of device that is absent, {refusal}"
        )
    first = run.record["first_batch"]
    return {
        step: Batches(run.spec, torch.device(name if is_here[name] else "cpu"), first)
        for step, name in (devices or {0: "cpu"}).items()
    }
