"""Self-contained HTML pages, which make no network request."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from html import escape
from itertools import count
from pathlib import Path
from typing import Any
from unicodedata import normalize

import pandas as pd
import plotly.graph_objects as go
from jinja2 import Environment, PackageLoader
from plotly.offline import get_plotlyjs

from mechicl.errors import UserError
from mechicl.files import write_atomically
from mechicl.language import LanguageModel
from mechicl.model import Model, Origin
from mechicl.report.figures import PLOT_CONFIG, figure_table, save_figures
from mechicl.report.figures.data import labels_in, plain
from mechicl.report.glossary import terms_in
from mechicl.report.headings import Headings, heading
from mechicl.store import Run
from mechicl.table_text import cell_text, sort_key, to_csv
from mechicl.tasks import Task

TEMPLATES = Environment(
    loader=PackageLoader("mechicl.report", "assets"), autoescape=True, trim_blocks=True
)
TEMPLATES.filters |= {"cell": cell_text, "heading": heading, "sort_key": sort_key}
TEMPLATES.filters["plain"] = lambda figure: json.loads(figure.to_json())
TEMPLATES.filters["csv"] = lambda figure: to_csv(figure_table(figure))
TEMPLATES.globals |= {"plotly": get_plotlyjs, "plot_config": PLOT_CONFIG}
_TERMS_ANCHOR = "terms"
# The bytes that a page's, a section's and a figure's title each give to a file's name.
_SHORT = 30
_LATIN_ACCENTS = re.compile(r"(?<=[a-z])[\u0300-\u036f]+")


def slug(title: str, most_bytes: int = 50) -> str:
    """A title as a short name that is safe in an address and in a folder."""
    letters = normalize("NFKD", title.replace("σ", "sigma").lower())
    unaccented = normalize("NFC", _LATIN_ACCENTS.sub("", letters))
    words = re.sub(r"[\W_]+", "-", unaccented)
    # File systems limit a name's bytes, of which a letter may take several.
    return words.encode()[:most_bytes].decode(errors="ignore").strip("-")


def _numbered(names: Iterable[str]) -> list[str]:
    """A name that comes again gets the first free number, as in errors-2."""
    taken: list[str] = []
    for name in names:
        choices = (f"{name}-{number}" if number > 1 else name for number in count(1))
        taken.append(next(each for each in choices if each not in taken))
    return taken


@dataclass(frozen=True)
class Marked:
    """A finding or a table's cell with more to it than its text.

    `link` is the anchor of a section. `tone` colours it: good, bad, unsure or muted. `lead` comes
    first, in bold, and is the link if there is one.
    """

    text: str
    link: str = ""
    tone: str = ""
    lead: str = ""

    def __str__(self) -> str:
        return f"{self.lead} {self.text}".strip()


@dataclass(frozen=True)
class Section:
    """One part of a `Page`. It shows its `findings`, `figures`, `embedded` HTML and `table`.

    `caption` says how to read them. `headings` gives the words for columns where the usual ones do
    not fit. `anchor` is by default the title's slug. A section of `level` 2 falls under the one
    before it. `tables` stand side by side under their titles. A `folded` table opens on a click,
    and so does all that follows the findings of a `collapsed` section. `per_row` is the most
    figures that stand side by side.
    """

    title: str
    caption: str
    figures: Sequence[go.Figure] = ()
    table: pd.DataFrame | None = None
    findings: Sequence[str | Marked] = ()
    headings: Headings = None
    anchor: str = ""
    level: int = 1
    folded: bool = False
    embedded: str = ""
    tables: Mapping[str, pd.DataFrame] = field(default_factory=dict)
    collapsed: bool = False
    per_row: int = 0

    def __post_init__(self) -> None:
        _require_list("figures", self.figures, go.Figure, "Plotly figures")
        _require_list("findings", self.findings, str | Marked, "sentences")
        if not isinstance(self.table, pd.DataFrame | None):
            raise UserError(f"table must be a DataFrame, got a {type(self.table).__name__}.")

    def words(self) -> Iterator[str]:
        """Yield all the text that a reader meets in it."""
        yield from (self.title, self.caption, *map(str, self.findings))
        for figure in self.figures:
            layout = figure.layout
            titles = [
                layout.title,
                *(layout[key].title for key in layout if key.startswith(("xaxis", "yaxis"))),
            ]
            yield from (plain(title.text) for title in titles)
            yield from (plain(note.text) for note in layout.annotations)
            yield from labels_in(figure)
        for table in (self.table, *self.tables.values()):
            if table is not None:
                yield from _words_of(table, self.headings)


def _require_list(name: str, items: Any, kind: Any, words: str) -> None:
    """One sentence would otherwise be listed letter by letter."""
    is_list = isinstance(items, Sequence) and not isinstance(items, str)
    if not (is_list and all(isinstance(item, kind) for item in items)):
        raise UserError(f"{name} must be a list of {words}, even if there is only one.")


def _words_of(table: pd.DataFrame, headings: Headings) -> Iterator[str]:
    yield from (heading(name, headings) for name in table.columns)
    yield from {str(value) for value in table.select_dtypes(exclude="number").to_numpy().flat}


class Document:
    """A result that saves as one HTML file, and displays by itself in a notebook."""

    def html(self) -> str:
        """Return the whole page as HTML."""
        return self.as_page().html()

    def as_page(self) -> "Page":
        """Return its findings and sections, as a `Page`."""
        raise NotImplementedError

    def save(self, path: str | Path) -> Path:
        """Write the page as one HTML file, which needs no other, and return its path."""
        return write_atomically(path, self.html())

    def save_figures(self, folder: str | Path) -> list[Path]:
        """Write each figure as SVG and PDF, and its data as CSV. It needs `mechicl[figures]`.

        No file is replaced but those of an earlier call for this page, if they are unchanged.
        """
        page = self.as_page()
        figures = {name: each for part in page.named_figures() for name, each in part.items()}
        return save_figures(figures, folder, source=page.title)

    def _repr_html_(self) -> str:
        style = "width:100%;height:720px;border:0"
        return f'<iframe style="{style}" srcdoc="{escape(self.html())}"></iframe>'


@dataclass(frozen=True, repr=False)
class Page(Document):
    """An HTML page that opens with `findings`, in sentences, and goes on with `sections`.

    `about` has paragraphs on the set-up, which follow the findings, and `footer` has groups of
    settings. The page lists its contents, and defines the terms that it uses. `terms` adds
    definitions or replaces them, and an empty one leaves its term out. `intro` comes before all.
    """

    title: str
    findings: Sequence[str | Marked]
    sections: Sequence[Section]
    footer: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    about: Sequence[str] = ()
    terms: Mapping[str, str] = field(default_factory=dict)
    intro: str = ""

    def __post_init__(self) -> None:
        _require_list("findings", self.findings, str | Marked, "sentences")
        _require_list("sections", self.sections, Section, "Sections")
        _require_list("about", self.about, str, "paragraphs")

    def as_page(self) -> "Page":
        """Return this page itself."""
        return self

    def anchors(self) -> list[str]:
        """Return each section's anchor for links. One that comes again is numbered."""
        wanted = [each.anchor or slug(each.title) or "section" for each in self.sections]
        return _numbered([_TERMS_ANCHOR, *wanted])[1:]

    def named_figures(self) -> list[dict[str, go.Figure]]:
        """Return, for each section, its figures by the names of their files."""
        named, page = [], slug(self.title, _SHORT)
        # Titles that differ only at their ends are cut alike.
        parts = _numbered(slug(anchor, _SHORT) for anchor in self.anchors())
        for part, section in zip(parts, self.sections, strict=True):
            words = [
                (page, part, str(number), slug(plain(figure.layout.title.text), _SHORT))
                for number, figure in enumerate(section.figures, 1)
            ]
            names = ["_".join(filter(None, each)) for each in words]
            named.append(dict(zip(names, section.figures, strict=True)))
        return named

    def glossary(self) -> dict[str, str]:
        """Return the terms that the page uses, with their definitions."""
        words = [self.title, self.intro, *map(str, self.findings), *self.about]
        words += [each for section in self.sections for each in section.words()]
        terms = terms_in("\n".join(words)) | dict(self.terms)
        return {term: definition for term, definition in terms.items() if definition}

    def html(self) -> str:
        """Return the whole page as HTML."""
        parts = list(zip(self.anchors(), self.sections, self.named_figures(), strict=True))
        template = TEMPLATES.get_template("page.html")
        return template.render(vars(self), parts=parts, glossary=self.glossary())


def about_errors(task: Task) -> str:
    """What an error on this task is, with any divisor."""
    sentence = f"Errors are the mean {task.objective.name}"
    if task.error_scale == 1:
        return f"{sentence}."
    divisor = "the dimension, " if task.error_scale == task.dim else ""
    return f"{sentence}, divided by {divisor}{task.error_scale:.4g}."


def about_task(task: Task) -> str:
    """The task and its errors, in a few sentences."""
    sentences = [f"The task is {task.describe()}.", task.explain(), about_errors(task)]
    return " ".join(filter(None, [*sentences, "Ranges are 95% intervals."]))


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
