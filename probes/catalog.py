"""The probes by name, as `mechicl probe` runs them."""

import inspect
import json
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

import pandas as pd
import plotly.graph_objects as go
from pydantic import ConfigDict, TypeAdapter, ValidationError

from mechicl.errors import NotApplicable, UserError, look_up
from mechicl.probes.attention import language as language_heads
from mechicl.probes.attention.composition import composition
from mechicl.probes.attention.copying import copying
from mechicl.probes.attention.duplicate_token import duplicate_token
from mechicl.probes.attention.entropy import entropy
from mechicl.probes.attention.patterns import between_heads, head_findings, head_grid
from mechicl.probes.attention.prefix_matching import prefix_matching
from mechicl.probes.attention.previous_token import previous_token
from mechicl.probes.attention.shares import x_share, y_share
from mechicl.probes.attention.soft_prefix_matching import soft_prefix_matching
from mechicl.probes.behaviour.algorithm import algorithm
from mechicl.probes.behaviour.ambiguous_sentences import (
    ambiguous,
    ambiguous_findings,
    ambiguous_sentences,
)
from mechicl.probes.behaviour.boundary import boundary, boundary_findings
from mechicl.probes.behaviour.class_preference import class_preference, preference_findings
from mechicl.probes.behaviour.comparison import ranking_findings, rankings
from mechicl.probes.behaviour.context_use import context_findings, context_use
from mechicl.probes.behaviour.hole import hole, hole_findings
from mechicl.probes.behaviour.nearest_sequences import nearest_findings, nearest_sequences
from mechicl.probes.behaviour.projection import projection_agreement
from mechicl.probes.behaviour.response_curve import response, response_curve
from mechicl.probes.behaviour.reversed_labels import reversed_findings, reversed_labels
from mechicl.probes.behaviour.synthetic_words import synthetic, synthetic_findings, synthetic_words
from mechicl.probes.causal.activation_patching import activation_patching, patches
from mechicl.probes.causal.head_ablation import head_ablation
from mechicl.probes.causal.induction_ablation import induction_ablation
from mechicl.probes.causal.induction_heads import induction_findings, induction_heads
from mechicl.probes.causal.minimal_circuit import circuit_findings, minimal_circuit
from mechicl.probes.causal.path_patching import path_patching
from mechicl.probes.causal.saturation import saturation, saturation_findings
from mechicl.probes.representation.algorithm_steps import algorithm_steps, step_findings, steps
from mechicl.probes.representation.attribution import attribution
from mechicl.probes.representation.layer_readout import layer_readout
from mechicl.probes.representation.linear_probes import draw, linear_probes
from mechicl.report import curves, dots, heatmaps
from mechicl.values import first_line

Draw: TypeAlias = Callable[[pd.DataFrame], list[go.Figure]]


@dataclass(frozen=True)
class Probe:
    """`companions` are probes that complete this one's page and summary, where they apply."""

    measure: Callable[..., pd.DataFrame]
    draw: Draw = lambda _: []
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
    return Probe(measure, head_grid, head_findings)


HEAD_SCORES = {
    "prefix-matching": prefix_matching,
    "soft-prefix-matching": soft_prefix_matching,
    "previous-token": previous_token,
    "duplicate-token": duplicate_token,
    "copying": copying,
    "entropy": entropy,
    "x-share": x_share,
    "y-share": y_share,
    "head-ablation": head_ablation,
}
PROBES = {name: head_probe(measure) for name, measure in HEAD_SCORES.items()} | {
    "composition": Probe(composition, between_heads("score")),
    "induction-heads": Probe(induction_heads, findings=induction_findings),
    "minimal-circuit": Probe(
        minimal_circuit,
        lambda t: heatmaps(t.astype({"in_circuit": float}), "head", "layer", "in_circuit"),
        circuit_findings,
    ),
    "attribution": Probe(attribution, partial(dots, label="site", value="share")),
    "layer-readout": Probe(
        layer_readout,
        lambda t: curves(
            t.assign(by=t["blocks"].map("after {} blocks".format)), "k", "error", "by", log_y=True
        ),
    ),
    "linear-probes": Probe(linear_probes, draw),
    "activation-patching": Probe(activation_patching, patches),
    "path-patching": Probe(path_patching, between_heads("recovered")),
    "projection": Probe(
        projection_agreement,
        rankings,
        ranking_findings,
        ("nearest-sequences", "hole", "context-use"),
    ),
    "nearest-sequences": Probe(nearest_sequences, findings=nearest_findings),
    "hole": Probe(hole, partial(curves, x="radius", y="pull"), hole_findings),
    "context-use": Probe(
        context_use,
        partial(dots, label="context", value="change", by="test", log=True),
        context_findings,
    ),
    "boundary": Probe(
        boundary,
        findings=boundary_findings,
        companions=("response-curve", "saturation"),
    ),
    "response-curve": Probe(response_curve, response),
    "saturation": Probe(saturation, findings=saturation_findings),
    "algorithm": Probe(
        algorithm,
        rankings,
        ranking_findings,
        ("algorithm-steps", "class-preference"),
    ),
    "algorithm-steps": Probe(
        algorithm_steps,
        steps,
        step_findings,
    ),
    "class-preference": Probe(
        class_preference,
        partial(curves, x="k", y="gap", by="rival", facet="test", log_y=True),
        preference_findings,
    ),
}
LANGUAGE_PROBES = {
    "prefix-matching": head_probe(language_heads.prefix_matching),
    "previous-token": head_probe(language_heads.previous_token),
    "duplicate-token": head_probe(language_heads.duplicate_token),
    "induction-ablation": Probe(induction_ablation),
    "reversed-labels": Probe(
        reversed_labels,
        partial(curves, x="k", y="accuracy", by="answer", facet="words"),
        reversed_findings,
    ),
    "synthetic-words": Probe(synthetic_words, synthetic, synthetic_findings),
    "ambiguous-sentences": Probe(
        ambiguous_sentences,
        ambiguous,
        ambiguous_findings,
    ),
}
