"""Running a probe by name, and its page."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd
import torch

from mechicl.errors import NotApplicable, look_up
from mechicl.evaluation.predictors import estimator, is_estimator_name
from mechicl.language import PREFIX, LanguageModel
from mechicl.probes.catalog import LANGUAGE_PROBES, PROBES, Probe
from mechicl.probes.snapshots import last_snapshot, on_snapshots, over_training
from mechicl.report import Page, Section
from mechicl.report.page import Document, provenance
from mechicl.store import Run, load
from mechicl.tasks import Task

_SHORT_TABLE = 30


@dataclass(frozen=True, repr=False)
class Probed(Document):
    """The table of a probe, and those of its companions. In a notebook it shows as a page."""

    subject: Any
    results: Mapping[str, tuple[Probe, pd.DataFrame]]

    @property
    def table(self) -> pd.DataFrame:
        return next(iter(self.results.values()))[1]

    @property
    def findings(self) -> list[str]:
        """Of the last snapshot, if there are several."""
        return [
            line
            for probe, table in self.results.values()
            for line in probe.findings(last_snapshot(table))
        ]

    def html(self) -> str:
        sections = []
        for name, (probe, table) in self.results.items():
            if "step" in table:
                sections.append(over_training(table, Run(self.subject.origin.folder)))
            last = last_snapshot(table)
            figures = probe.draw(last)
            sections.append(
                Section(
                    name,
                    probe.caption,
                    figures,
                    last if len(last) <= _SHORT_TABLE or not figures else None,
                )
            )
        title = (
            f"{next(iter(self.results))}: "
            f"{getattr(self.subject, 'name', getattr(self.subject, 'kind', ''))}"
        )
        return Page(title, self.findings, sections, provenance([self.subject])).html()


def probe(
    name: str,
    subject: Any,
    settings: Mapping[str, Any] | None = None,
    *,
    snapshots: bool = False,
    companions: bool = True,
    device: torch.device | str = "cpu",
    **options: Any,
) -> Probed:
    """Run a probe by name on a model, or on what names one: a run, an estimator or hf:NAME.

    With `snapshots`, it runs on each snapshot, and the table gains a `step` column.
    """
    options |= settings or {}
    named = isinstance(subject, str | Path)
    is_language = isinstance(subject, LanguageModel) or (named and str(subject).startswith(PREFIX))
    probes = LANGUAGE_PROBES if is_language else PROBES
    if name not in probes and name in PROBES | LANGUAGE_PROBES:
        raise NotApplicable(
            f"{name} is not a probe for {'language models' if is_language else 'runs'}."
        )
    chosen = look_up("probe", name, probes)
    if named and is_language:
        subject = LanguageModel(subject, device)
    elif named:
        subject = (
            estimator(subject, Task())
            if is_estimator_name(subject)
            else load(subject, device=device)
        )
    shared: dict[str, Any] = {
        key: options.pop(key) for key in ("prompts", "seed") if key in options
    }
    if snapshots:
        return Probed(subject, {name: (chosen, on_snapshots(chosen, subject, shared, options))})
    results = {name: (chosen, chosen.run(subject, shared, options))}
    for other in chosen.companions if companions else ():
        with suppress(NotApplicable):
            results[other] = probes[other], probes[other].run(subject, shared | options, {})
    return Probed(subject, results)
