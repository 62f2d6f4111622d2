"""Running experiments: train what they name, measure, judge, and write the site."""

import re
from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path

import pandas as pd
import torch

from mechicl import plugins
from mechicl.errors import UserError, look_up
from mechicl.experiments.catalog import CATALOG
from mechicl.experiments.experiment import Bench, Experiment
from mechicl.experiments.scales import Scale
from mechicl.experiments.site import site
from mechicl.experiments.verdicts import judge, main_findings
from mechicl.files import claim, write_atomically
from mechicl.report import Page
from mechicl.scheduling import Failures, Job, Scheduler
from mechicl.stamps import digest, is_current, write_stamped
from mechicl.store import load
from mechicl.table_text import to_csv
from mechicl.training import RunSpec


def _named(name: str) -> list[Experiment]:
    """An id, a prefix such as `naim`, or a Python file that defines a list EXPERIMENTS."""
    if not name.endswith(".py"):
        family = [each for each in CATALOG.values() if each.id.startswith(f"{name}-")]
        return family if family and name not in CATALOG else [look_up("experiment", name, CATALOG)]
    found = plugins.load(name).get("EXPERIMENTS")
    if not (
        isinstance(found, list | tuple) and all(isinstance(each, Experiment) for each in found)
    ):
        raise UserError(f"{name} must define EXPERIMENTS, a list of Experiment values.")
    for each in found:
        if each.id in CATALOG or not re.fullmatch(r"\w[\w.-]*", each.table or each.id):
            raise UserError(f"{name}: the id {each.id!r} is taken, or cannot name a file.")
    return list(found)


class Reproduction:
    """Some experiments at one scale, in one folder, as `mechicl reproduce` runs them.

    `names` are ids, prefixes such as `naim`, or Python files. With none, it takes the whole
    catalog. After `run`, `page` is their site.
    """

    page: Page

    def __init__(self, names: Sequence[str], scale: Scale, scheduler: Scheduler) -> None:
        self.scale, self.scheduler = scale, scheduler
        suffix = "" if scale.recipe == "fast" else f"-{scale.recipe}"
        self.folder = scheduler.folder / f"{scale.name}{suffix}"
        found = {each.id: (name, each) for name in names or CATALOG for each in _named(name)}
        self.sources = {key: name for key, (name, _) in found.items()}
        self.experiments = [each for _, each in found.values()]

    def listing(self) -> pd.DataFrame:
        """A row for each experiment, with its id, title and number of claims."""
        rows = [(each.id, each.title, len(each.claims)) for each in self.experiments]
        return pd.DataFrame(rows, columns=["id", "title", "claims"])

    def specs(self, *experiments: Experiment) -> list[RunSpec]:
        """The specs of every run that these experiments need, or that all of them need."""
        chosen = experiments or self.experiments
        return [
            spec for each in chosen for seeds in each.runs(self.scale).values() for spec in seeds
        ]

    def _table_path(self, experiment: Experiment) -> Path:
        return self.folder.absolute() / "tables" / f"{experiment.table or experiment.id}.csv"

    def _inputs(self, experiment: Experiment) -> str:
        """A digest of what a table is made from. Only users' own files can define what it uses."""
        runs = [spec.settings() for spec in self.specs(experiment)]
        return digest([asdict(self.scale), runs], with_plugins=experiment.id not in CATALOG)

    def _is_measured(self, experiment: Experiment) -> bool:
        path = self._table_path(experiment)
        return path.exists() and is_current(path, self._inputs(experiment))

    def run(self) -> tuple[pd.DataFrame, Failures]:
        """Train and measure what is not yet done. Returns the verdicts, and what failed.

        The site is written as `index.html` in `self.folder`.
        """
        with claim(self.folder):
            failures = self._measure([e for e in self.experiments if not self._is_measured(e)])
            verdicts = self._write_site(failures)
        asked = verdicts[verdicts["experiment"].isin(list(self.sources))]
        return asked.drop(columns="premises"), failures

    def _measure(self, experiments: list[Experiment]) -> Failures:
        pending = {self._table_path(each): each for each in experiments}
        failures = self.scheduler.train([s for each in pending.values() for s in self.specs(each)])
        jobs = []
        for path, each in pending.items():
            folders = {
                name: [self.scheduler.folder_of(spec) for spec in seeds]
                for name, seeds in each.runs(self.scale).items()
            }
            if any(str(folder) in failures for seeds in folders.values() for folder in seeds):
                failures[path.stem] = "One of its runs failed."
            else:
                study = partial(_study, self.sources[each.id], each.id, self.scale, folders)
                jobs.append(Job((path.stem,), partial(study, path, self._inputs(each))))
        return failures | self.scheduler.run("Measuring", jobs)

    def _write_site(self, failures: Failures) -> pd.DataFrame:
        """It keeps the catalog's experiments that earlier commands measured."""
        known = CATALOG | {each.id: each for each in self.experiments}
        tables = {
            name: pd.read_csv(self._table_path(each))
            for name, each in known.items()
            if self._is_measured(each)
        }
        shown = [each for name, each in known.items() if name in tables or name in self.sources]
        verdicts = judge(shown, tables, self.scale, failures)
        write_atomically(self.folder / "verdicts.csv", to_csv(verdicts))
        headlines = main_findings(shown, tables, verdicts, failures)
        write_atomically(self.folder / "findings.csv", to_csv(headlines))
        self.page = site(shown, tables, verdicts, headlines, self.scale, failures)
        self.page.save(self.folder / "index.html")
        return verdicts


def _study(
    source: str,
    name: str,
    scale: Scale,
    folders: dict[str, list[Path]],
    path: Path,
    inputs: str,
    device: torch.device,
) -> Failures:
    experiment = next(each for each in _named(source) if each.id == name)
    models = {
        label: [load(folder, device=device) for folder in seeds] for label, seeds in folders.items()
    }
    write_stamped(path, to_csv(experiment.study(Bench(models, scale, device)), digits=5), inputs)
    return {}
