"""The probes by name, as `mechicl probe` runs them."""

import inspect
import json
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import pandas as pd
from pydantic import ConfigDict, TypeAdapter, ValidationError

from mechicl.errors import NotApplicable, UserError, look_up
from mechicl.probes import (
    ablation,
    algorithms,
    boundaries,
    circuits,
    heads,
    language_heads,
    language_tasks,
    language_views,
    patching,
    residual,
    views,
)
from mechicl.probes import neighbour_tests as neighbours
from mechicl.probes.comparison import ranking_findings
from mechicl.report import curves, dots, heatmaps
from mechicl.values import first_line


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
        return first_line(self.measure)

    @property
    def options(self) -> Mapping[str, inspect.Parameter]:
        parameters = inspect.signature(self.measure).parameters
        return {name: p for name, p in parameters.items() if p.kind is p.KEYWORD_ONLY}

    def run(self, subject: Any, options: Mapping[str, Any]) -> pd.DataFrame:
        wanted = next(iter(inspect.signature(self.measure).parameters.values())).annotation
        if isinstance(wanted, type) and not isinstance(subject, wanted):
            raise NotApplicable(f"This probe needs a {wanted.__name__}, such as a trained run.")
        return self.measure(subject, **{k: self._checked(k, v) for k, v in options.items()})

    def _checked(self, name: str, value: Any) -> Any:
        option = look_up("option", name, self.options)
        if isinstance(option.default, tuple) and isinstance(value, str):
            value = [value]
        negative = isinstance(value, int) and value < 0
        if negative or isinstance(value, bool) or (isinstance(value, list) and not value):
            raise UserError(f"{name} cannot be {json.dumps(value)}.")
        if name == "prompts" and value == 1:
            raise UserError("A probe's findings rest on intervals, which need at least 2 prompts.")
        one: Any = tuple.__class_getitem__(option.annotation)  # lets a model take the config too
        adapter = TypeAdapter(one, config=ConfigDict(arbitrary_types_allowed=True))
        try:
            return adapter.validate_python((value,))[0]
        except ValidationError as error:
            raise UserError(f"{name}: {error.errors()[0]['msg']}, got {value!r}.") from None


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
        language_views.reversed_findings,
    ),
    "synthetic-words": Probe(
        language_tasks.synthetic_words, language_views.synthetic, language_views.synthetic_findings
    ),
    "ambiguous-sentences": Probe(
        language_tasks.ambiguous_sentences,
        language_views.ambiguous,
        language_views.ambiguous_findings,
    ),
}
