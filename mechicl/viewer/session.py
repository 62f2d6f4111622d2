"""What the live explorer computes. It knows nothing of Dash."""

import json
import threading
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, Literal

import torch
from pydantic import NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor

from mechicl.errors import NotApplicable, UserError
from mechicl.hooks import (
    Ablator,
    Intervention,
    Mode,
    Site,
    intervened,
    measurement,
    parse_sites,
)
from mechicl.probes.behaviour.boundary import boundary_values
from mechicl.probes.catalog import HEAD_SCORES
from mechicl.store import Run
from mechicl.tasks import (
    TASKS,
    Regression,
    Scaled,
    WordLabels,
    as_regression,
    later_half,
    named_task,
)
from mechicl.values import Value
from mechicl.viewer import plots
from mechicl.viewer.pages import head_scores
from mechicl.viewer.scenes import prompt_scene
from mechicl.viewer.shown import Shown

TRAINED = "as trained"


class Shift(Value):
    """The explorer's controls. `label_shift` moves the range of a retrieval task's labels."""

    task: str = TRAINED
    sigma: PositiveFloat = 1.0
    input_scale: PositiveFloat = 1.0
    input_offset: float = 0.0
    label_shift: int = 0
    order: Literal["random", "ascending"] = "random"
    points: PositiveInt
    seed: NonNegativeInt = 0

    def applied_to(self, task: Regression) -> Regression:
        if self.task != TRAINED:
            task = named_task(self.task, dim=task.dim)
        labels = task.labels
        if isinstance(labels, WordLabels):
            labels = labels.replace(shift=[end + self.label_shift for end in labels.shift])
        return task.widened(self.sigma).replace(
            inputs=Scaled(of=task.inputs, factor=self.input_scale, offset=self.input_offset),
            labels=labels,
            order=self.order,
            points=self.points,
        )


class Choice(Value):
    """What was clicked in one run's viewer. `query` counts tokens."""

    head: NonNegativeInt = 0
    query: NonNegativeInt | None = None
    sort: str = "layer"
    ablated: tuple[str, ...] = ()


def fitting_tasks(task: Regression) -> list[str]:
    others = {name: named_task(name, dim=task.dim) for name in TASKS}
    shape = (task.dim, task.has_word_labels)
    return [TRAINED, *(name for name, t in others.items() if (t.dim, t.has_word_labels) == shape)]


class Session:
    """One run. Requests take turns, since hooks belong to the model that they share."""

    def __init__(self, run: Run, device: torch.device | str = "cpu") -> None:
        self.run, self.lock = run, threading.Lock()
        self.task = as_regression(run.spec.task, "The explorer")
        if not run.snapshots:
            raise UserError(f"{run.name} has no snapshot yet.")
        self.ablator = lru_cache(maxsize=4)(lambda step: Ablator(run.model(step, device)))
        self.score = lru_cache(maxsize=256)(
            lambda step, name: head_scores(self.ablator(step).model, [name])
        )
        self.model = self.ablator(run.snapshots[-1]).model
        self.is_planar = self.task.dim == 1 and not self.task.has_word_labels
        try:
            self.bounds = boundary_values(self.model) if self.is_planar else []
        except NotApplicable:
            self.bounds = []

    @measurement
    def frame(
        self, shown: Shown, step: int, choice: Choice, mode: Mode
    ) -> tuple[dict[str, Any], dict[str, Any], str]:
        """The packed attention, the plot, and a line of results."""
        with self.lock:
            ablator, xs, ys = self.ablator(step), shown.xs, shown.ys.nan_to_num(0.0)
            model, points = ablator.model, xs.shape[1]
            predictor = intervened(ablator, Intervention(parse_sites(model, choice.ablated), mode))
            scene, layout = prompt_scene(predictor, xs, ys), model.layout
            x_tokens, k = range(layout.token_count(points))[layout.queries], points - 1
            if choice.query is not None:
                k = min(k, layout.point_count(choice.query + 1) - 1)
            packed = scene.packed(
                self.score(step, choice.sort) if choice.sort in HEAD_SCORES else {}
            )
            packed |= {"sorts": list(HEAD_SCORES), "query": x_tokens[k]}
            packed["parts"] = [str(site) for site in model.sites("mlp") + model.sites("attn")]
            predicted = predictor.predict(xs, ys)
            errors = (predicted - shown.ys).square().mean(-1)[0] / shown.error_scale
            if self.is_planar:
                attention = torch.zeros(points)
                if scene.names:
                    row = scene.patterns.flatten(0, 1)[choice.head, x_tokens[k]]
                    attention = row[layout.queries] + row[layout.labels]
                plot = plots.plane(
                    shown, predictor, k, attention, float(predicted[0, k, 0]), self.bounds
                )
            else:
                plot = plots.by_length(errors)

        def numbers(values: Tensor) -> str:
            first = ", ".join(f"{value:.3f}" for value in values[:3].tolist())
            return f"{first}, …" if len(values) > 3 else first

        error = float(errors[later_half(points)].nanmean())
        result = (
            f"Step {step}, point {k}: prediction {numbers(predicted[0, k])}; "
            f"label {numbers(shown.ys[0, k])}."
        )
        result += f" Error on the later half: {error:.4g}."
        origin = model.origin
        if untrained := origin and origin.untrained(model.task, points):
            result += f" The prompt reaches untrained {untrained}."
        return packed, plot, result

    def plan(self, choice: Choice, mode: Mode) -> str:
        return plan_text(self.run.name, parse_sites(self.model, choice.ablated), mode)


def plan_text(model: str, sites: Sequence[Site], mode: Mode) -> str:
    """A plan for `mechicl ablate`. JSON's lists of strings are TOML's too."""
    together = [list(map(str, sites))] if sites else []
    keys = {"runs": [model], "sites": together, "replacements": [mode]}
    return "".join(
        f"{key} = {json.dumps(value, ensure_ascii=False)}\n" for key, value in keys.items()
    )
