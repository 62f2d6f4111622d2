"""Choosing among a task's suites and tests by name."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from mechicl.errors import NotApplicable, UserError, unknown
from mechicl.tasks import Suite, Task, Test
from mechicl.tasks.shifts import IN_DISTRIBUTION
from mechicl.tasks.task import MAX_POINTS

PROFILE = "profile"


def all_suites() -> dict[str, Suite]:
    """Those of every kind of task."""
    kinds = (kind for kind in Task.kinds.values() if issubclass(kind, Task))
    return {name: suite for kind in kinds for name, suite in kind.suites.items()}


def build_tests(names: Sequence[str], task: Task, longest: int = MAX_POINTS) -> list[Test]:
    """Tests by their suite's name or their own. `profile` is every suite but a paper's own.

    A shift that would leave the task's prompts as they are is left out, or refused if it is named.
    """
    chosen: list[Test] = []
    for name in names:
        if name == PROFILE:
            tests = [test for test in _in_profile(task, longest) if not _is_idle(test, task)]
        elif name in task.suites:
            tests = [test for test in _built(name, task, longest) if not _is_idle(test, task)]
            if not tests:
                needs = task.suites[name].needs or "a shift that changes its prompts"
                raise NotApplicable(f"The suite {name!r} does not fit this task: it needs {needs}.")
        else:
            tests = [_single(name, task, longest)]
        chosen += [test for test in tests if test not in chosen]
    return chosen


def _built(name: str, task: Task, longest: int) -> list[Test]:
    tests = task.suites[name].build(task, longest)
    return [replace(test, columns={"suite": name} | test.columns) for test in tests]


def _in_profile(task: Task, longest: int) -> Iterator[Test]:
    for name, suite in task.suites.items():
        if not suite.protocol:
            with suppress(UserError):  # its shifts make no valid task of this one
                yield from _built(name, task, longest)


def _is_idle(test: Test, task: Task) -> bool:
    suite = test.columns["suite"]
    return (
        suite != IN_DISTRIBUTION and not task.suites[suite].protocol and test.task.draws_like(task)
    )


def _single(name: str, task: Task, longest: int) -> Test:
    test = next((test for test in _in_profile(task, longest) if test.name == name), None)
    if test is None:
        if name in all_suites():
            raise NotApplicable(
                f"The suite {name!r} does not fit this task, whose suites are "
                f"{', '.join(task.suites)}."
            )
        raise unknown("suite", name, [*task.suites, PROFILE])
    # A class's name promises no shift, so a model can be tested on its own class among others.
    if test.columns["suite"] != "function-class" and _is_idle(test, task):
        raise NotApplicable(f"{name!r} would change nothing in the prompts of this task.")
    return test


def key_tests(task: Task) -> list[Test]:
    """The training task and a shift or two, for measurements that are too slow for all."""
    tests = list(_in_profile(task, MAX_POINTS))
    unseen = [test for test in tests if test.columns["suite"].startswith("unseen")]
    scaled = [
        test
        for test in tests
        if test.name in ("coefficients x 3", "inputs x 3") and test.columns["suite"] != "garg"
    ]
    return [test for test in (tests[0], *(unseen[-1:] or scaled)) if not _is_idle(test, task)]
