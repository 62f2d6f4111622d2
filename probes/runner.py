"""Running a probe by name, and its page."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd
import torch

from mechicl.errors import NotApplicable, UserError, look_up
from mechicl.evaluation.predictors import estimator, is_estimator_name
from mechicl.evaluation.suites import build_tests
from mechicl.language import PREFIX, LanguageModel
from mechicl.probes.catalog import LANGUAGE_PROBES, PROBES, Probe
from mechicl.probes.snapshots import last_snapshot, on_snapshots, over_training
from mechicl.probes.untrained import run_marked, untrained_in
from mechicl.report import Page, Section
from mechicl.report.page import Document, about_task, provenance
from mechicl.store import Run, load
from mechicl.tasks import Task
from mechicl.tasks.task import MAX_POINTS
from mechicl.training.settings import make_task
from mechicl.values import flatten

_SHORT_TABLE = 30


@dataclass(frozen=True, repr=False)
class Probed(Document):
    """The table of a probe, and those of its companions. In a notebook it shows as a page.

    What it says of the subject is noted at once, since hooks may come off before it is shown.
    """

    subject: Any
    results: Mapping[str, tuple[Probe, pd.DataFrame]]
    options: Mapping[str, Any]
    test: str | None
    name: str
    untrained: str
    provenance: Mapping[str, dict[str, Any]]

    @property
    def table(self) -> pd.DataFrame:
        return next(iter(self.results.values()))[1]

    @property
    def findings(self) -> list[str]:
        """Of the last snapshot, if there are several."""
        opening = self._shift()
        if self.untrained:
            opening.append(f"The prompts reach {self.untrained} that {self.name} never trained on.")
        return opening + [
            line
            for probe, table in self.results.values()
            for line in probe.findings(last_snapshot(table))
        ]

    def _shift(self) -> list[str]:
        task, trained = self.options.get("task"), getattr(self.subject, "task", None)
        if not task or task == trained:
            return []
        if self.test:
            return [f"Measured under a shift: {self.test}."]
        before, now = (flatten({"task": each.dump()}) for each in (trained or Task(), task))
        changes = (f"{key} = {value}" for key, value in now.items() if before.get(key) != value)
        return [f"Measured under a shift: {', '.join(changes) or 'lines'}."]

    def _footer(self) -> dict[str, dict[str, Any]]:
        used = {
            name: {
                k: self.options.get(k, o.default) for k, o in probe.options.items() if k != "task"
            }
            for name, (probe, _) in self.results.items()
        }
        if task := self.options.get("task"):
            used["tested on"] = flatten({"task": task.dump()})
        return used | dict(self.provenance)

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
        title = f"{next(iter(self.results))}: {self.name}"
        task = self.options.get("task") or getattr(self.subject, "task", None)
        opening = [about_task(task)] if task else []
        return Page(title, opening + self.findings, sections, self._footer()).html()


def probe(
    name: str,
    subject: Any,
    settings: Mapping[str, Any] | None = None,
    *,
    suite: str | None = None,
    snapshots: bool = False,
    companions: bool = True,
    device: torch.device | str = "cpu",
    **options: Any,
) -> Probed:
    """Run a probe by name on a model, or on what names one: a run, an estimator or hf:NAME.

    `suite` names a test to probe under, and `task` or `task.*` keys change the training task.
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
    elif named and not is_estimator_name(subject):
        subject = load(subject, device=device)
    for key in {"prompts", "seed"} - chosen.options.keys():
        options.pop(key, None)  # a probe that reads only weights has no use for them
    shift = {key: options.pop(key) for key in list(options) if key.partition(".")[0] == "task"}
    if shift or suite:
        if "task" not in chosen.options:
            raise NotApplicable(f"{name} cannot be measured on another task.")
        options["task"] = _shifted_task(subject, shift, suite)
    if isinstance(subject, str):
        subject = estimator(subject, options.get("task") or Task())
    if snapshots:
        results = {name: (chosen, on_snapshots(chosen, subject, options))}
    else:
        results = {name: (chosen, run_marked(chosen, subject, options))}
    for other in chosen.companions if companions and not snapshots else ():
        taken = {key: value for key, value in options.items() if key in probes[other].options}
        # One page shows one task.
        if ("task" in taken) == ("task" in options):
            with suppress(NotApplicable):
                results[other] = probes[other], run_marked(probes[other], subject, taken)
    return Probed(
        subject,
        results,
        options,
        suite,
        name=getattr(subject, "name", getattr(subject, "kind", "")),
        untrained=untrained_in(chosen, subject, options),
        provenance=provenance([subject]),
    )


def _shifted_task(subject: Any, shift: Mapping[str, Any], suite: str | None) -> Task:
    task = make_task(getattr(subject, "task", None), None, shift)
    if suite is None:
        return task
    tests = build_tests([suite], task, getattr(subject, "max_points", MAX_POINTS))
    if len(tests) > 1:
        names = ", ".join(repr(test.name) for test in tests)
        raise UserError(f"A probe takes one test at a time. Those of {suite} are {names}.")
    if tests[0].task.query != "next" or tests[0].label_scale != 1:
        raise NotApplicable(
            f"{suite!r} has its own way of scoring, which only eval and ablate take."
        )
    return tests[0].task
