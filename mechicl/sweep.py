"""A grid of runs, and one table of their results."""

import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import product
from math import prod
from pathlib import Path
from types import FunctionType
from typing import Annotated, Any

import pandas as pd
import torch
from pydantic import Field

from mechicl import plugins
from mechicl.errors import NotApplicable, UserError, look_up
from mechicl.estimators import Estimator
from mechicl.evaluation import evaluate
from mechicl.evaluation.predictors import estimator
from mechicl.evaluation.results import PROMPTS
from mechicl.evaluation.suites import build_tests
from mechicl.files import checksum, claim, read_toml, write_atomically
from mechicl.probes.runner import Request
from mechicl.probes.tables import distinct_names
from mechicl.scheduling import Failures, Job, Scheduler, Slurm
from mechicl.stamps import digest, is_current, note_loaded_code, write_stamped
from mechicl.store import Run
from mechicl.store.run import MANIFEST, find_run
from mechicl.store.sweeps import MARK, RESULTS
from mechicl.table_text import to_csv
from mechicl.tasks import Task
from mechicl.tasks.task import MAX_PROMPTS
from mechicl.training import RunSpec, make_spec
from mechicl.values import Value, flatten

MAX_RUNS = 10_000
# Among `baselines`, this stands for those of each run's task.
TASKS_OWN = "task"


class Tests(Value):
    """A sweep file's `[evaluate]`: what is measured on each run.

    `baselines` are the task's own, or named estimators. A probe is a name, or a table of its
    `name` and its options.
    """

    suites: Annotated[tuple[str, ...], Field(min_length=1)] = ("in-distribution",)
    prompts: Annotated[int, Field(ge=1, le=MAX_PROMPTS)] = PROMPTS
    baselines: tuple[str, ...] = ()
    probes: tuple[str | dict[str, Any], ...] = ()

    def estimators(self, task: Task) -> list[str]:
        """The names of the baselines for a run on this task."""
        named = [name for name in self.baselines if name != TASKS_OWN]
        return [*task.baselines(), *named] if TASKS_OWN in self.baselines else named

    def requests(self) -> dict[str, dict[str, Any]]:
        """Each probe's keys, by the file for its table. A probe that comes again is numbered."""
        entries = [{"name": each} if isinstance(each, str) else each for each in self.probes]
        names = distinct_names(_request(keys).probe.name for keys in entries)
        files = (f"probe-{name.replace(' #', '-')}.csv" for name in names)
        return dict(zip(files, entries, strict=True))


def _request(keys: dict[str, Any]) -> Request:
    options = dict(keys)
    if "name" not in options:
        raise UserError('A table in evaluate.probes needs a name, as in name = "entropy".')
    manner = options.keys() & {"suite", "snapshots", "ablate", "replacement"}
    how = {key: options.pop(key) for key in manner}
    return Request.of(options.pop("name"), options, **how)


@dataclass(frozen=True)
class Sweep:
    """A grid of runs, and what to measure on each. `cells` pairs the grid's keys with a spec."""

    cells: list[tuple[dict[str, Any], RunSpec]]
    tests: Tests
    slurm: Slurm | None

    @classmethod
    def read(cls, path: str | Path) -> "Sweep":
        """Read a spec file with a `[grid]` of lists, and optionally `[evaluate]` and `[slurm]`."""
        base = read_toml(path)
        grid, slurm = base.pop("grid", None), base.pop("slurm", None)
        asked = base.pop("evaluate", {})
        if isinstance(asked, dict) and isinstance(asked.get("baselines"), bool):
            asked["baselines"] = [TASKS_OWN] if asked["baselines"] else []
        tests = Tests.parse(asked)
        if not isinstance(grid, dict) or not grid:
            raise UserError(f"{path} needs a [grid] table, with lines such as seed = [0, 1, 2].")
        grid = flatten(grid)
        for key, values in grid.items():
            if not isinstance(values, list) or not values:
                raise UserError(f"{path}: grid.{key} must be a list of one or more values.")
        if (count := prod(map(len, grid.values()))) > MAX_RUNS:
            raise UserError(f"{path} has {count:,} runs, and the limit is {MAX_RUNS:,}.")
        points = [dict(zip(grid, values, strict=True)) for values in product(*grid.values())]
        cells = [(point, make_spec("lines", base, point)) for point in points]
        for task in {spec.task for _, spec in cells}:
            build_tests(tests.suites, task)  # a wrong name is refused before anything trains
            for name in tests.estimators(task):
                look_up("estimator", name.partition(":")[0], Estimator.kinds)
                estimator(name, task)
        tests.requests()
        for parent in {spec.start_from for _, spec in cells if spec.start_from}:
            find_run(parent)
        return cls(cells, tests, None if slurm is None else Slurm.parse(slurm))

    def plan(self, scheduler: Scheduler) -> tuple[pd.DataFrame, float]:
        """`Scheduler.plan` for its runs, with the grid's keys in front."""
        table, minutes = scheduler.plan([spec for _, spec in self.cells])
        points = {scheduler.folder_of(spec).name: point for point, spec in reversed(self.cells)}
        keys = pd.DataFrame([_as_columns(points[name]) for name in table["run"]])
        return keys.join(table.drop(columns=keys.columns, errors="ignore")), minutes

    def run(self, scheduler: Scheduler) -> tuple[pd.DataFrame, Failures]:
        """Train and measure what is not yet done. Returns the table of results, and what failed."""
        results, mark = scheduler.folder / RESULTS, scheduler.folder / MARK
        if (scheduler.folder / MANIFEST).exists() or (results.exists() and not mark.exists()):
            raise UserError(
                f"{scheduler.folder} holds a run, or a results.csv that no sweep wrote. "
                "Choose another folder with --out."
            )
        specs = {scheduler.folder_of(spec): spec for _, spec in self.cells}
        note_loaded_code()
        with claim(scheduler.folder):
            mark.touch()
            failures = scheduler.train(list(specs.values()))
            trained = {f: spec for f, spec in specs.items() if str(f) not in failures}
            table, failed = self._score(scheduler, trained)
            for file, keys in self.tests.requests().items():
                failed |= self._probe(scheduler, trained, file, keys)
        return table, failures | failed

    def _score(
        self, scheduler: Scheduler, runs: dict[Path, RunSpec]
    ) -> tuple[pd.DataFrame, Failures]:
        """Test each run whose saved scores cannot be reused, and gather all in results.csv."""

        def baselines(spec: RunSpec) -> list[object]:
            return [estimator(each, spec.task) for each in self.tests.estimators(spec.task)]

        scoring = {key: self.tests.dump()[key] for key in ("suites", "prompts", "baselines")}
        name = f"scores-{checksum({key: v for key, v in scoring.items() if v})[:10]}.csv"
        jobs = [
            Job((str(folder),), partial(_run_tests, folder / name, self.tests, made_from))
            for folder, made_from in _stale(runs, name, baselines)
        ]
        failures = scheduler.run("Evaluating", jobs)
        scored = {folder for folder in runs if str(folder) not in failures}
        return self._gather(scheduler, scored, name, RESULTS), failures

    def _probe(
        self, scheduler: Scheduler, runs: dict[Path, RunSpec], file: str, keys: dict[str, Any]
    ) -> Failures:
        """Run one probe wherever its saved table cannot be reused, and gather all in `file`."""
        name, function = f"probe-{checksum(keys)[:10]}.csv", _request(keys).probe.measure
        jobs = [
            Job((f"{file} of {folder}",), partial(_run_probe, folder / name, keys, made_from))
            for folder, made_from in _stale(runs, name, lambda _: [function])
        ]
        failures = scheduler.run("Probing", jobs)
        probed = {folder for folder in runs if f"{file} of {folder}" not in failures}
        self._gather(scheduler, probed, name, file)
        return failures

    def _gather(self, scheduler: Scheduler, runs: set[Path], name: str, file: str) -> pd.DataFrame:
        """Join the table `name` of each of `runs` in the grid's order, and save that as `file`."""
        cells = ((point, scheduler.folder_of(spec)) for point, spec in self.cells)
        tables = [_rows(point, folder / name) for point, folder in cells if folder in runs]
        table = pd.concat(tables, ignore_index=True) if tables else pd.DataFrame()
        write_atomically(scheduler.folder / file, to_csv(table))
        return table


def _stale(
    runs: dict[Path, RunSpec], name: str, also_uses: Callable[[RunSpec], list[Any]]
) -> Iterator[tuple[Path, str]]:
    """The runs whose saved table cannot be reused, each with the digest of its inputs."""
    for folder, spec in runs.items():
        homes = list(_homes_of_users_classes((spec, *also_uses(spec))))
        made_from = digest([Run(folder).record["files"], homes], bool(homes or plugins.LOADED))
        # Code that was typed into a notebook or a prompt has no file to compare.
        if ("__main__", None) in homes or not is_current(folder / name, made_from):
            yield folder, made_from


def _homes_of_users_classes(value: object) -> Iterator[tuple[str, str | None]]:
    """The module and file of each. A spec has only their names, which other files may use too."""
    if isinstance(value, Value | FunctionType) and not value.__module__.startswith("mechicl."):
        yield value.__module__, getattr(sys.modules.get(value.__module__), "__file__", None)
    if isinstance(value, Value):
        value = tuple(dict(value).values())
    for part in value if isinstance(value, tuple) else ():
        yield from _homes_of_users_classes(part)


def _run_tests(path: Path, tests: Tests, made_from: str, device: torch.device) -> Failures:
    run = Run(path.parent)
    baselines = {name: name for name in tests.estimators(run.spec.task)}
    table = evaluate(
        {"model": run} | baselines,
        tests.suites,
        by_length=False,
        prompts=tests.prompts,
        device=device,
    )
    table.insert(table.columns.get_loc("predictor"), "run", "")
    write_stamped(path, to_csv(table if baselines else table.drop(columns="predictor")), made_from)
    return {}


def _run_probe(path: Path, keys: dict[str, Any], made_from: str, device: torch.device) -> Failures:
    try:
        table = _request(keys).on(Run(path.parent).model(device=device), device).table
    except NotApplicable as error:
        # A grid may hold a model that lacks what the probe needs, which is no failure.
        table = pd.DataFrame({"not_applicable": [str(error)]})
    write_stamped(path, to_csv(table), made_from)
    return {}


def _as_columns(point: dict[str, Any]) -> dict[str, Any]:
    return {key: str(v) if isinstance(v, dict | list) else v for key, v in point.items()}


def _rows(point: dict[str, Any], path: Path) -> pd.DataFrame:
    measured = pd.read_csv(path).assign(run=str(path.parent))
    keys = _as_columns(point)
    measured = measured.rename(columns={key: f"{key}_measured" for key in keys})
    return pd.DataFrame(keys, index=measured.index).join(measured)
