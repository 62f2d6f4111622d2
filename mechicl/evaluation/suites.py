"""Families of distribution shifts, each built around the task that a model was trained on."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from fractions import Fraction
from itertools import product
from typing import Any

from mechicl.errors import NotApplicable, UserError, unknown
from mechicl.evaluation.naim import coefficient_shift
from mechicl.tasks import (
    TASKS,
    Exact,
    Folded,
    HalfNormal,
    Holed,
    Linear,
    Noisy,
    Normal,
    Pool,
    Scaled,
    Sparse,
    SquareRoot,
    Stretched,
    Task,
    WordIndex,
    WordLabels,
    Words,
)
from mechicl.tasks.regression.distributions import WORD_COUNT
from mechicl.tasks.regression.task import MAX_POINTS
from mechicl.tasks.shifts import Test

_SCALAR_CLASSES = (
    *("linear", "sparse", "quadratic", "cubic", "square-root", "linear-quadratic"),
    *("relu-net", "sigmoid-net", "tree"),
)


@dataclass(frozen=True)
class Suite:
    """`build` takes the task and the longest prompt allowed. It gives no tests where unfit."""

    summary: str
    build: Callable[[Task, int], list[Test]]
    needs: str = ""
    in_profile: bool = True


def _has_real_inputs(task: Task) -> bool:
    return not isinstance(task.inputs, Words)


def _scaled(task: Task, part: str, factor: float) -> Test:
    shifted = task.with_inputs_scaled(factor) if part == "inputs" else task.widened(factor)
    return Test(f"{part} x {Fraction(factor).limit_denominator(10)}", shifted, {"level": factor})


def _coefficient_scale(task: Task, _: int) -> list[Test]:
    if not _has_real_inputs(task):
        return []
    return [_scaled(task, "coefficients", factor) for factor in (0.5, 2, 3, 5, 10)]


def _input_scale(task: Task, _: int) -> list[Test]:
    return [_scaled(task, "inputs", factor) for factor in (0.5, 2, 3, 5) if _has_real_inputs(task)]


def _input_offset(task: Task, _: int) -> list[Test]:
    return [
        Test(
            f"inputs + {by}", task.replace(inputs=Scaled(of=task.inputs, offset=by)), {"level": by}
        )
        for by in (1, 2, 4)
        if _has_real_inputs(task)
    ]


def _function_class(task: Task, _: int) -> list[Test]:
    if not _has_real_inputs(task):
        return []
    names: Sequence[str] = ("linear", "quadratic") if task.has_word_labels else _SCALAR_CLASSES
    if task.dim == 1 and not task.has_word_labels:
        names = ["polynomial", *names]
    if task.dim <= Sparse().active:  # every weight would be active
        names = [name for name in names if name != "sparse"]
    # What came with the training class does not carry over to the others.
    if isinstance(task.base_function, SquareRoot) and isinstance(task.inputs, HalfNormal):
        task = task.replace(inputs=Normal())
    if isinstance(task.coefficients, Holed):
        task = task.replace(coefficients=task.coefficients.of)
    tests = []
    for name in names:
        inputs = Folded(of=task.inputs) if name == "square-root" else task.inputs
        tests.append(Test(name, task.replace(function=TASKS[name]["function"], inputs=inputs)))
    return tests


def _garg(task: Task, _: int) -> list[Test]:
    if not _has_real_inputs(task) or task.has_word_labels:
        return []
    shifts: dict[str, dict[str, Any]] = {
        "random quadrants": {"query": "quadrant"},
        "overlapping query": {"query": "overlapping"},
        "label noise": {"labels": Noisy(rescale=True)},
    }
    if task.dim > 1:
        shifts |= {
            "orthogonal query": {"query": "orthogonal", "points": min(task.dim, task.points)},
            "half subspace": {"inputs": Stretched(of=task.inputs, spectrum="half")},
            "skewed covariance": {"inputs": Stretched(of=task.inputs, spectrum="skewed")},
        }
    tests = [Test(name, task.replace(**changes)) for name, changes in shifts.items()]
    # Garg et al. divide by the factor squared, which suits labels that scale with both parts.
    rescale = type(task.base_function) in (Linear, Sparse) and isinstance(task.labels, Exact)
    for part, factor in product(("inputs", "coefficients"), (1 / 3, 1 / 2, 2, 3)):
        test = _scaled(task, part, factor)
        tests.append(
            replace(test, name=f"{test.name}, rescaled", label_scale=factor) if rescale else test
        )
    return tests


def _sorted(task: Task, _: int) -> list[Test]:
    return [Test("sorted", task.replace(order="ascending"))]


def _long_prompts(task: Task, longest: int) -> list[Test]:
    points = min(longest, int(2.5 * task.points))
    return [Test(f"{points} points", task.replace(points=points))] if points > task.points else []


def shares_labels(trained: Task, tested: Task) -> bool:
    """Whether two tasks' word labels, which spread around their shifts, can meet."""
    if not (isinstance(trained.labels, WordLabels) and isinstance(tested.labels, WordLabels)):
        return False
    (low, high), (start, end) = trained.labels.shift, tested.labels.shift
    spread = trained.function.count if isinstance(trained.function, WordIndex) else 40
    return (
        not high - low + spread <= (start - low) % WORD_COUNT <= WORD_COUNT - spread - (end - start)
    )


def _unseen_labels(task: Task, _: int) -> list[Test]:
    if not isinstance(task.labels, WordLabels):
        return []
    # Wang et al.'s ranges, and one opposite the training range in the table.
    opposite = ((sum(task.labels.shift) + WORD_COUNT) // 2) % WORD_COUNT
    tests = [
        Test(f"shift {start}..{end}", task.replace(labels=task.labels.replace(shift=(start, end))))
        for start, end in [(10, 20), (500, 600), (3000, 3100), (opposite, opposite + 100)]
    ]
    return [test for test in tests if not shares_labels(task, test.task)]


def _unseen_functions(task: Task, _: int) -> list[Test]:
    if not isinstance(task.function, Pool):
        return []
    return [Test("outside the pool", task.replace(function=task.function.of))]


def _label_noise(task: Task, _: int) -> list[Test]:
    return [
        Test(f"noise {std}", task.replace(labels=Noisy(std=std)), {"level": std})
        for std in (0.1, 0.5, 1.0)
        if not task.has_word_labels
    ]


def _naim(summary: str, **options: bool) -> Suite:
    def build(task: Task, _: int) -> list[Test]:
        return coefficient_shift(**options) if task.dim == 1 else []

    return Suite(summary, build, "one input dimension", in_profile=False)


_REAL = "real-valued inputs"
SUITES = {
    "in-distribution": Suite("the training task", lambda task, _: [Test("in distribution", task)]),
    "coefficient-scale": Suite(
        "scaled coefficients", _coefficient_scale, "labels that follow the coefficients' size"
    ),
    "input-scale": Suite("scaled inputs", _input_scale, _REAL),
    "input-offset": Suite("inputs moved off centre", _input_offset, _REAL),
    "function-class": Suite("other function classes", _function_class, _REAL),
    "garg": Suite("Garg et al.'s shifts", _garg, f"{_REAL} and scalar labels"),
    "sorted": Suite("inputs in ascending order", _sorted, "inputs in random order"),
    "long-prompts": Suite(
        "prompts longer than in training", _long_prompts, "room in the position table"
    ),
    "unseen-labels": Suite("labels that training never used", _unseen_labels, "unused word labels"),
    "unseen-functions": Suite("functions outside the pool", _unseen_functions, "a finite pool"),
    "label-noise": Suite("noisy labels", _label_noise, "scalar labels"),
    "coefficient-shift": _naim("Naim et al.'s Tables 2 and 4"),
    "coefficient-shift-uniform": _naim("Naim et al.'s Tables 1 and 3", uniform=True),
    "coefficient-shift-sorted": _naim("Table 1's sorted rows", uniform=True, ascending=True),
}
PROFILE = "profile"


def build_tests(names: Sequence[str], task: Task, longest: int = MAX_POINTS) -> list[Test]:
    """Tests by their suite's name or their own. `profile` is every suite but Naim et al.'s.

    A shift that would leave the task's prompts as they are is left out, or refused if it is named.
    """
    chosen: list[Test] = []
    for name in names:
        if name == PROFILE:
            tests = [test for test in _in_profile(task, longest) if not _is_idle(test, task)]
        elif name in SUITES:
            tests = [test for test in _built(name, task, longest) if not _is_idle(test, task)]
            if not tests:
                raise NotApplicable(
                    f"The suite {name!r} does not fit this task: it needs {SUITES[name].needs}."
                )
        else:
            tests = [_single(name, task, longest)]
        chosen += [test for test in tests if test not in chosen]
    return chosen


def _built(name: str, task: Task, longest: int) -> list[Test]:
    tests = SUITES[name].build(task, longest)
    return [replace(test, columns={"suite": name} | test.columns) for test in tests]


def _in_profile(task: Task, longest: int) -> Iterator[Test]:
    for name, suite in SUITES.items():
        if suite.in_profile:
            with suppress(UserError):  # its shifts make no valid task of this one
                yield from _built(name, task, longest)


def _is_idle(test: Test, task: Task) -> bool:
    suite = test.columns["suite"]
    return suite != "in-distribution" and SUITES[suite].in_profile and test.task.draws_like(task)


def _single(name: str, task: Task, longest: int) -> Test:
    test = next((test for test in _in_profile(task, longest) if test.name == name), None)
    if test is None:
        raise unknown("suite", name, [*SUITES, PROFILE])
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


def widenings(task: Task, factors: Sequence[float]) -> dict[str, Task]:
    """The task with its coefficients scaled, by name. Factors that change nothing are left out."""
    widened = {factor: task.widened(factor) for factor in factors}
    return {
        f"coefficients x {factor}": each
        for factor, each in widened.items()
        if factor == 1 or not each.draws_like(task)
    }
