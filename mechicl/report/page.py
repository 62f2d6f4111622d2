"""Self-contained HTML pages, which make no network request."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from html import escape
from pathlib import Path
from typing import Any

import pandas as pd
import plotly.graph_objects as go
from jinja2 import Environment, PackageLoader
from plotly.offline import get_plotlyjs

from mechicl.files import write_atomically
from mechicl.language import LanguageModel
from mechicl.model import Model, Origin
from mechicl.report.tables import cell_text
from mechicl.store import Run
from mechicl.tasks import Task

TEMPLATES = Environment(
    loader=PackageLoader("mechicl.report", "assets"), autoescape=True, trim_blocks=True
)
TEMPLATES.filters["cell"] = cell_text
TEMPLATES.filters["plain"] = lambda figure: json.loads(figure.to_json())
TEMPLATES.globals["plotly"] = get_plotlyjs


@dataclass(frozen=True)
class Section:
    """`caption` says how to read the figures and the table."""

    title: str
    caption: str
    figures: Sequence[go.Figure] = ()
    table: pd.DataFrame | None = None


class Document:
    """Saves as one file, and displays by itself in a notebook."""

    def html(self) -> str:
        raise NotImplementedError

    def save(self, path: str | Path) -> Path:
        return write_atomically(path, self.html())

    def _repr_html_(self) -> str:
        style = "width:100%;height:720px;border:0"
        return f'<iframe style="{style}" srcdoc="{escape(self.html())}"></iframe>'


@dataclass(frozen=True, repr=False)
class Page(Document):
    title: str
    findings: Sequence[str]
    sections: Sequence[Section]
    footer: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)

    def html(self) -> str:
        return TEMPLATES.get_template("page.html").render(vars(self))


def about_task(task: Task) -> str:
    scale = "" if task.error_scale == 1 else f", divided by {task.error_scale:.4g}"
    errors = f"Errors on it are the mean {task.objective.name}{scale}, with 95% intervals."
    return " ".join(filter(None, [f"The task is {task.describe()}.", task.explain(), errors]))


def provenance(predictors: Iterable[object]) -> dict[str, dict[str, Any]]:
    """For a page's foot: where each model is from, what was done to it, and how it was trained."""
    footer = {}
    for model in predictors:
        if isinstance(model, Model) and (origin := model.origin):
            footer[model.name] = _source(origin) | _training(Run(origin.folder))
        elif isinstance(model, LanguageModel):
            footer[model.name] = {"precision": model.precision}
    return footer


def _source(origin: Origin) -> dict[str, str]:
    facts = {}
    if origin.bundled:
        facts["source"] = "bundled with mechicl, and not trained here"
    if origin.edited:
        facts["edited"] = f"its weights or parts differ from those of {origin.name}, trained thus"
    if origin.interventions:
        facts["interventions"] = "; ".join(origin.interventions)
    if origin.hooks:
        facts["hooks"] = ", ".join(origin.hooks)
    return facts


def _training(run: Run) -> dict[str, Any]:
    facts = {key: value for key, value in run.spec.settings().items() if value is not None}
    set_up = run.record["environments"][-1:] or [{"imported": "yes"}]
    return facts | {key: value for key, value in set_up[0].items() if key != "from_step"}
