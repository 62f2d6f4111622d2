"""A grid of runs, and one table of their results."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import product
from math import prod
from pathlib import Path
from typing import Annotated, Any

import pandas as pd
import torch
from pydantic import Field

from mechicl import plugins
from mechicl.errors import UserError
from mechicl.evaluation import evaluate
from mechicl.evaluation.results import PROMPTS
from mechicl.evaluation.suites import build_tests
from mechicl.files import checksum, claim, read_toml, write_atomically
from mechicl.report.tables import to_csv
from mechicl.scheduling import Failures, Job, Scheduler, Slurm
from mechicl.stamps import digest, is_current, note_loaded_code, write_stamped
from mechicl.store import Run
from mechicl.store.run import MANIFEST, find_run
from mechicl.tasks.task import MAX_PROMPTS
from mechicl.training import RunSpec, make_spec
from mechicl.values import Value, flatten

MAX_RUNS = 10_000


class Tests(Value):
    suites: Annotated[tuple[str, ...], Field(min_length=1)] = ("in-distribution",)
    prompts: Annotated[int, Field(ge=1, le=MAX_PROMPTS)] = PROMPTS


@dataclass(frozen=True)
class Sweep:
    """A spec file with a `[grid]` of lists, and optionally `[evaluate]` and `[slurm]`."""

    cells: list[tuple[dict[str, Any], RunSpec]]
    tests: Tests
    slurm: Slurm | None

    @classmethod
    def read(cls, path: str | Path) -> "Sweep":
        base = read_toml(path)
        grid, slurm = base.pop("grid", None), base.pop("slurm", None)
        tests = Tests.parse(base.pop("evaluate", {}))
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
        for parent in {spec.start_from for _, spec in cells if spec.start_from}:
            find_run(parent)
        return cls(cells, tests, None if slurm is None else Slurm.parse(slurm))

    def run(self, scheduler: Scheduler) -> tuple[pd.DataFrame, Failures]:
        """The table of the runs that finished, also written as results.csv, and what failed."""
        folders = [scheduler.folder_of(spec) for _, spec in self.cells]
        name = f"scores-{checksum(self.tests.dump())[:10]}.csv"
        results, mark = scheduler.folder / "results.csv", scheduler.folder / ".sweep"
        if (scheduler.folder / MANIFEST).exists() or (results.exists() and not mark.exists()):
            raise UserError(
                f"{scheduler.folder} holds a run, or a results.csv that no sweep wrote. "
                "Choose another folder with --out."
            )
        specs = dict(zip(folders, (spec for _, spec in self.cells), strict=True))
        note_loaded_code()
        with claim(scheduler.folder):
            mark.touch()
            failures = scheduler.train(list(specs.values()))
            trained = {f: spec for f, spec in specs.items() if str(f) not in failures}
            jobs = self._scoring_jobs(trained, name)
            failures |= scheduler.run("Evaluating", jobs)
            tables = [
                _rows(point, folder / name)
                for (point, _), folder in zip(self.cells, folders, strict=True)
                if str(folder) not in failures
            ]
            table = pd.concat(tables, ignore_index=True) if tables else pd.DataFrame()
            write_atomically(results, to_csv(table))
        return table, failures

    def _scoring_jobs(self, runs: dict[Path, RunSpec], name: str) -> list[Job]:
        """One for each run whose saved scores cannot be reused."""
        jobs = []
        for folder, spec in runs.items():
            homes = list(_homes_of_users_classes(spec))
            made_from = digest([Run(folder).record["files"], homes], bool(homes or plugins.LOADED))
            # A class that was typed into a notebook or a prompt has no file to compare.
            if ("__main__", None) in homes or not is_current(folder / name, made_from):
                work = partial(_score, folder / name, self.tests, made_from)
                jobs.append(Job((str(folder),), work))
        return jobs


def _homes_of_users_classes(value: object) -> Iterator[tuple[str, str | None]]:
    """The module and file of each. A spec has only their names, which other files may use too."""
    if isinstance(value, Value):
        if not (module := type(value).__module__).startswith("mechicl."):
            yield module, getattr(sys.modules.get(module), "__file__", None)
        value = tuple(dict(value).values())
    for part in value if isinstance(value, tuple) else ():
        yield from _homes_of_users_classes(part)


def _score(path: Path, tests: Tests, made_from: str, device: torch.device) -> Failures:
    table = evaluate(
        path.parent, tests.suites, by_length=False, prompts=tests.prompts, device=device
    )
    write_stamped(path, to_csv(table), made_from)
    return {}


def _rows(point: dict[str, Any], path: Path) -> pd.DataFrame:
    scores = pd.read_csv(path).rename(columns={"predictor": "run"}).assign(run=str(path.parent))
    keys = {key: str(v) if isinstance(v, dict | list) else v for key, v in point.items()}
    return pd.DataFrame(keys, index=scores.index).join(scores)
