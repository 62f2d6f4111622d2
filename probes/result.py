"""What a probe gives for one model: its table, its findings and its page."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from mechicl.probes.registry import Probe
from mechicl.probes.snapshots import last_snapshot, over_training
from mechicl.report import Page, Section
from mechicl.report.page import Document, about_task
from mechicl.store import Run
from mechicl.tasks import Task

_SHORT_TABLE = 30


@dataclass(frozen=True, repr=False)
class Probed(Document):
    """The table of a probe, and those of its companions. In a notebook it shows as a page.

    What it says of the model is noted at once, since hooks may come off before it is shown.
    `snapshots_of` is the folder of the run, if each of its snapshots was probed.
    """

    name: str
    task: Task | None
    results: Mapping[str, tuple[Probe, pd.DataFrame]]
    cautions: list[str]
    footer: Mapping[str, dict[str, Any]]
    snapshots_of: Path | None = None

    @property
    def table(self) -> pd.DataFrame:
        return next(iter(self.results.values()))[1]

    @property
    def findings(self) -> list[str]:
        """Of the last snapshot, if there are several."""
        return self.cautions + [
            line
            for probe, table in self.results.values()
            if probe.findings
            for line in probe.findings(self._last(table))
        ]

    def _last(self, table: pd.DataFrame) -> pd.DataFrame:
        return last_snapshot(table) if self.snapshots_of else table

    def sections(self) -> Iterator[Section]:
        for probe, table in self.results.values():
            if self.snapshots_of:
                yield over_training(probe, table, Run(self.snapshots_of))
            last = self._last(table)
            figures = probe.draw(last) if probe.draw else []
            shown = last if len(last) <= _SHORT_TABLE or not figures else None
            yield Section(probe.name, probe.caption, figures, shown)

    def html(self) -> str:
        title = f"{next(iter(self.results))}: {self.name}"
        opening = [about_task(self.task)] if self.task else []
        return Page(title, opening + self.findings, list(self.sections()), self.footer).html()
