"""A grid of runs, and one table of their results."""

from dataclasses import dataclass
from functools import partial
from itertools import product
from math import prod
from pathlib import Path
from typing import Annotated, Any

import pandas as pd
import torch
from pydantic import Field

from mechicl.errors import UserError
from mechicl.evaluation import evaluate
from mechicl.evaluation.results import PROMPTS
from mechicl.evaluation.suites import build_tests
from mechicl.files import read_toml, write_atomically
from mechicl.report.tables import to_csv
from mechicl.scheduling import Failures, Job, Scheduler, Slurm
from mechicl.store import make_spec
from mechicl.store.run import checksum
from mechicl.tasks.task import MAX_PROMPTS
from mechicl.training import RunSpec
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
        preset, grid, slurm = (
            base.pop("preset", "lines"),
            base.pop("grid", None),
            base.pop("slurm", None),
        )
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
        cells = [(point, make_spec(preset, base, point)) for point in points]
        for task in {spec.task for _, spec in cells}:
            build_tests(tests.suites, task)  # a wrong name is refused before anything trains
        return cls(cells, tests, None if slurm is None else Slurm.parse(slurm))

    def run(self, scheduler: Scheduler) -> tuple[pd.DataFrame, Failures]:
        """The table of the runs that finished, also written as results.csv, and what failed."""
        failures = scheduler.train([spec for _, spec in self.cells])
        name = f"scores-{checksum(self.tests.dump())[:10]}.csv"
        folders = [scheduler.folder_of(spec) for _, spec in self.cells]
        pending = [
            f for f in dict.fromkeys(folders) if str(f) not in failures and not (f / name).exists()
        ]
        failures |= scheduler.run(
            "Evaluating", [Job((str(f),), partial(_score, f / name, self.tests)) for f in pending]
        )
        tables = []
        for (point, _), folder in zip(self.cells, folders, strict=True):
            if str(folder) not in failures:
                scores = pd.read_csv(folder / name).rename(columns={"predictor": "run"})
                flat = {
                    key: str(value) if isinstance(value, dict | list) else value
                    for key, value in point.items()
                }
                tables.append(
                    pd.DataFrame(flat, index=scores.index).join(scores.assign(run=str(folder)))
                )
        table = pd.concat(tables, ignore_index=True) if tables else pd.DataFrame()
        write_atomically(scheduler.folder / "results.csv", to_csv(table))
        return table, failures


def _score(path: Path, tests: Tests, device: torch.device) -> Failures:
    table = evaluate(
        path.parent, tests.suites, by_length=False, prompts=tests.prompts, device=device
    )
    write_atomically(path, to_csv(table))
    return {}
