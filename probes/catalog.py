"""The probes by name, as `mechicl probe` runs them."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from pydantic import ConfigDict, TypeAdapter, ValidationError

from mechicl.errors import NotApplicable, UserError, look_up
from mechicl.evaluation.predictors import estimator, is_estimator_name
from mechicl.language import PREFIX, LanguageModel
from mechicl.model import Transformer
from mechicl.probes import (
    ablation,
    algorithms,
    boundaries,
    circuits,
    heads,
    language_heads,
    language_tasks,
    patching,
    residual,
    views,
)
from mechicl.probes import neighbour_tests as neighbours
from mechicl.probes.comparison import ranking_findings
from mechicl.progress import Progress
from mechicl.report import Page, Section, curves, dots, heatmaps
from mechicl.report.page import Document, provenance
from mechicl.store import Run, load, open_run
from mechicl.tasks import Task

_SHORT_TABLE = 30
_MEASURES = (
    "score",
    "share",
    "recovered",
    "r2",
    "error",
    "gap",
    "B",
    "kept",
    "correlation",
    "pull",
    "change",
    "prediction",
)
_KEYS = (
    "from_layer",
    "from_head",
    "layer",
    "head",
    "kind",
    "part",
    "token",
    "site",
    "target",
    "blocks",
    "side",
    "frozen",
    "test",
    "candidate",
    "context",
    "method",
    "radius",
    "rival",
)


@dataclass(frozen=True)
class Probe:
    """`companions` are probes that complete this one's page and summary, where they apply."""

    measure: Callable[..., pd.DataFrame]
    draw: views.Draw = lambda _: []
    findings: Callable[[pd.DataFrame], Iterable[str]] = lambda _: ()
    companions: tuple[str, ...] = ()

    @property
    def caption(self) -> str:
        return " ".join((self.measure.__doc__ or "").replace("`", "").split())

    @property
    def summary(self) -> str:
        return (self.measure.__doc__ or "").partition("\n")[0]

    @property
    def options(self) -> Mapping[str, inspect.Parameter]:
        parameters = inspect.signature(self.measure).parameters
        return {name: p for name, p in parameters.items() if p.kind is p.KEYWORD_ONLY}

    def run(self, subject: Any, shared: Mapping[str, Any], own: Mapping[str, Any]) -> pd.DataFrame:
        """`shared` options are passed if the probe takes them. Its `own` must be valid."""
        wanted = next(iter(inspect.signature(self.measure).parameters.values())).annotation
        if isinstance(wanted, type) and not isinstance(subject, wanted):
            raise NotApplicable(f"This probe needs a {wanted.__name__}, such as a trained run.")
        options = {name: value for name, value in shared.items() if name in self.options}
        for name, value in own.items():
            annotation = look_up("option", name, self.options).annotation
            one: Any = tuple.__class_getitem__(annotation)  # lets a model take the config too
            adapter = TypeAdapter(one, config=ConfigDict(arbitrary_types_allowed=True))
            try:
                (options[name],) = adapter.validate_python((value,))
            except ValidationError as error:
                raise UserError(f"{name}: {error.errors()[0]['msg']}, got {value!r}.") from None
        return self.measure(subject, **options)


def head_probe(measure: Callable[..., pd.DataFrame]) -> Probe:
    return Probe(measure, views.head_grid, views.head_findings)


HEAD_SCORES = {
    "prefix-matching": heads.prefix_matching,
    "soft-prefix-matching": heads.soft_prefix_matching,
    "previous-token": heads.previous_token,
    "duplicate-token": heads.duplicate_token,
    "copying": heads.copying,
    "entropy": heads.entropy,
    "x-share": heads.x_share,
    "y-share": heads.y_share,
    "head-ablation": ablation.head_ablation,
}
PROBES = {name: head_probe(measure) for name, measure in HEAD_SCORES.items()} | {
    "composition": Probe(heads.composition, views.between_heads("score")),
    "induction-heads": Probe(circuits.induction_heads, findings=views.induction_findings),
    "minimal-circuit": Probe(
        circuits.minimal_circuit,
        lambda t: heatmaps(t.astype({"in_circuit": float}), "head", "layer", "in_circuit"),
        views.circuit_findings,
    ),
    "attribution": Probe(residual.attribution, partial(dots, label="site", value="share")),
    "layer-readout": Probe(
        residual.layer_readout,
        lambda t: curves(
            t.assign(by=t["blocks"].map("after {} blocks".format)), "k", "error", "by", log_y=True
        ),
    ),
    "linear-probes": Probe(residual.linear_probes, views.linear_probes),
    "activation-patching": Probe(patching.activation_patching, views.patches),
    "path-patching": Probe(patching.path_patching, views.between_heads("recovered")),
    "projection": Probe(
        neighbours.projection_agreement,
        views.rankings,
        ranking_findings,
        ("nearest-sequences", "hole", "context-use"),
    ),
    "nearest-sequences": Probe(neighbours.nearest_sequences, findings=views.nearest_findings),
    "hole": Probe(neighbours.hole, partial(curves, x="radius", y="pull"), views.hole_findings),
    "context-use": Probe(
        neighbours.context_use,
        partial(dots, label="context", value="change", by="test", log=True),
        views.context_findings,
    ),
    "boundary": Probe(
        boundaries.boundary,
        findings=views.boundary_findings,
        companions=("response-curve", "saturation"),
    ),
    "response-curve": Probe(boundaries.response_curve, views.response),
    "saturation": Probe(boundaries.saturation, findings=views.saturation_findings),
    "algorithm": Probe(
        algorithms.algorithm,
        views.rankings,
        ranking_findings,
        ("algorithm-steps", "class-preference"),
    ),
    "algorithm-steps": Probe(
        algorithms.algorithm_steps,
        views.steps,
        views.step_findings,
    ),
    "class-preference": Probe(
        algorithms.class_preference,
        partial(curves, x="k", y="gap", by="rival", facet="test", log_y=True),
        views.preference_findings,
    ),
}


LANGUAGE_PROBES = {
    "prefix-matching": head_probe(language_heads.prefix_matching),
    "previous-token": head_probe(language_heads.previous_token),
    "duplicate-token": head_probe(language_heads.duplicate_token),
    "induction-ablation": Probe(language_heads.induction_ablation),
    "reversed-labels": Probe(
        language_tasks.reversed_labels,
        partial(curves, x="k", y="accuracy", by="answer", facet="words"),
        views.reversed_findings,
    ),
    "synthetic-words": Probe(
        language_tasks.synthetic_words, views.synthetic, views.synthetic_findings
    ),
    "ambiguous-sentences": Probe(
        language_tasks.ambiguous_sentences, views.ambiguous, views.ambiguous_findings
    ),
}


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
            line for probe, table in self.results.values() for line in probe.findings(_last(table))
        ]

    def html(self) -> str:
        sections = []
        for name, (probe, table) in self.results.items():
            if "step" in table:
                sections.append(_over_training(table, Run(self.subject.origin.folder)))
            last = _last(table)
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
    *,
    snapshots: bool = False,
    companions: bool = True,
    device: torch.device | str = "cpu",
    step: int | None = None,
    **options: Any,
) -> Probed:
    """Run a probe by name on a model, or on what names one: a run, an estimator or hf:NAME.

    With `snapshots`, it runs on each snapshot, and the table gains a `step` column.
    """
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
            else load(subject, step, device)
        )
    shared: dict[str, Any] = {
        key: options.pop(key) for key in ("prompts", "seed") if key in options
    }
    if snapshots:
        return Probed(subject, {name: (chosen, _on_snapshots(chosen, subject, shared, options))})
    results = {name: (chosen, chosen.run(subject, shared, options))}
    for other in chosen.companions if companions else ():
        with suppress(NotApplicable):
            results[other] = probes[other], probes[other].run(subject, shared | options, {})
    return Probed(subject, results)


def _on_snapshots(
    chosen: Probe, model: Any, shared: dict[str, Any], own: dict[str, Any]
) -> pd.DataFrame:
    if not (isinstance(model, Transformer) and model.origin):
        raise NotApplicable("Only a run has snapshots.")
    run, tables = open_run(model.origin.folder), []
    with Progress("Probing snapshots", len(run.snapshots)) as progress:
        for step in progress.over(run.snapshots):
            try:
                tables.append(
                    chosen.run(run.model(step, model.device), shared, own).assign(step=step)
                )
            except NotApplicable:
                # An early snapshot may have nothing to measure yet.
                if step == run.snapshots[-1]:
                    raise
    table = pd.concat([table for table in tables if len(table)] or tables, ignore_index=True)
    table.attrs["last_step"] = run.snapshots[-1]
    return table


def _last(table: pd.DataFrame) -> pd.DataFrame:
    return (
        table[table["step"] == table.attrs["last_step"]].drop(columns="step")
        if "step" in table
        else table
    )


def _over_training(table: pd.DataFrame, run: Run) -> Section:
    measure = next(name for name in _MEASURES if name in table)
    keys = [key for key in _KEYS if key in table]
    named = (
        views.head_names(table)
        if keys == ["layer", "head"]
        else table[keys].astype(str).apply(" ".join, axis=1)
    )
    series = table.assign(series=named).groupby(["series", "step"], as_index=False)[measure].mean()
    leading = series.groupby("series")[measure].last().abs().nlargest(8).index
    shown = series[series["series"].isin(leading) & (series["step"] > 0)]
    figures = curves(shown, "step", measure, "series", log_x=True) if len(shown) else []
    if len(run.metrics):
        figures += curves(run.metrics, "step", "loss", log_x=True, log_y=True)
    caption = (
        f"The {measure} at each snapshot, for the 8 series that end "
        "largest, beside the training loss."
    )
    return Section("Over training", caption, figures)
