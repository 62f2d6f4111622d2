"""One probe on several models, with the spread over seeds.

Which number a head has is an accident of its seed. So heads are matched between seeds by the rank
of their score in their layer: the best of layer 1 with the best of layer 1.
"""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import pandas as pd

from mechicl.errors import UserError
from mechicl.model import Origin
from mechicl.probes.registry import Overview, Probe
from mechicl.probes.result import Probed
from mechicl.probes.tables import labels_of, measure_of, row_names
from mechicl.probes.wording import listed
from mechicl.report import Page, Section
from mechicl.report.page import Document, about_task
from mechicl.table_text import cell_text
from mechicl.values import flatten

RANK = "rank_in_layer"
SPREAD = ["seeds", "seed_mean", "seed_std"]
_HEAD_COLUMNS = ("head", "from_head")
_HEAD_IN_NAME = r"(?<=\d)H\d+"
_MOST_SENTENCES, _MOST_ROWS, _MOST_NAMED = 4, 60, 3


@dataclass(frozen=True, repr=False)
class Compared(Document):
    """What a probe found in several models: a `table`, `findings` in words, and a page to `save`.

    `each` has every model's own result. `origins` says which differ only by seed.
    """

    probe: Probe
    each: Mapping[str, Probed]
    origins: Mapping[str, Origin]
    cautions: list[str]

    @cached_property
    def table(self) -> pd.DataFrame:
        """All models' rows under a `model` column, with the spread over seeds if there is any."""
        table = self._joined
        if self._spread is None:
            return table
        return table.join(self._spread.filter([RANK, *SPREAD]))

    @cached_property
    def _joined(self) -> pd.DataFrame:
        tables = {name: result.table for name, result in self.each.items()}
        if any("model" in table for table in tables.values()):
            raise UserError(f"{self.probe.name} has a column named model. Give it another name.")
        named = [table.assign(model=name) for name, table in tables.items()]
        joined = pd.concat([table for table in named if len(table)] or named, ignore_index=True)
        if "untrained" in joined:
            joined["untrained"] = joined["untrained"].fillna("")
        return joined[["model", *joined.columns.drop("model")]]

    @cached_property
    def _families(self) -> dict[str, str]:
        """For each model that has siblings, their names. A seed given twice counts once."""
        names = {(o.family, o.seed): name for name, o in reversed(list(self.origins.items()))}
        family_of = {name: family for (family, _), name in reversed(names.items())}
        sizes = Counter(family_of.values())
        return {
            name: ", ".join(other for other in family_of if family_of[other] == family)
            for name, family in family_of.items()
            if sizes[family] > 1
        }

    @cached_property
    def _measure(self) -> str | None:
        return self.probe.value or measure_of(self._joined)

    @property
    def _heading(self) -> str:
        return self.probe.wording.heading(self._measure or "")

    @cached_property
    def _spread(self) -> pd.DataFrame | None:
        """For the rows of models with siblings: the labels that match them, and their spread."""
        table, measure = self._joined, self._measure
        table = table[table["model"].isin(self._families)]
        if table.empty or not measure:
            return None
        labels = [name for name in labels_of(table, measure) if name != "model"]
        if self.probe.labels is not None:
            labels = [name for name in (*self.probe.labels, "step") if name in table]
        keys = _without_head_numbers(table[labels])
        has_heads = not keys.equals(table[labels])
        own = table[measure].astype(float).groupby([table["model"], *_columns(keys)], dropna=False)
        if has_heads:
            keys[RANK] = own.rank(method="first", ascending=False, na_option="bottom").astype(int)
        elif own.size().max() > 1:
            keys["row"] = own.cumcount()
        keys.insert(0, "models", table["model"].map(self._families))
        values = table[measure].astype(float).groupby(_columns(keys), dropna=False)
        spread = zip(SPREAD, ("count", "mean", "std"), strict=True)
        return keys.assign(**{name: values.transform(how) for name, how in spread})

    def _summary(self) -> pd.DataFrame:
        """The spread with one row for each thing measured, at the last snapshot."""
        assert self._spread is not None
        summary = self._spread.query("seeds > 1")
        if self.probe.labels == ():  # every row repeats one number for the whole model
            summary = summary.drop(columns="row", errors="ignore")
        summary = summary.drop_duplicates()
        if any(result.snapshots_of for result in self.each.values()):
            last = summary.groupby("models")["step"].transform("max")
            summary = summary[summary["step"] == last].drop(columns="step")
        return summary

    @cached_property
    def _overview(self) -> Overview | None:
        return self.probe.overview(self._joined, self.origins) if self.probe.overview else None

    @property
    def findings(self) -> list[str]:
        """Sentences on each model and on the seeds, or on all the models as a whole."""
        return self._findings({name: each.findings for name, each in self.each.items()})

    def _findings(self, by_model: Mapping[str, list[str]]) -> list[str]:
        if self._overview:
            own_cautions = (line for each in self.each.values() for line in each.cautions)
            return [*self._overview.findings, *dict.fromkeys(own_cautions), *self.cautions]
        own = [f"{name}: {' '.join(lines)}" for name, lines in by_model.items() if lines]
        return [*own, *self.cautions, *self._seed_findings()]

    def _seed_findings(self) -> Iterator[str]:
        if self._spread is None:
            return
        if self.probe.across_seeds:
            for models in dict.fromkeys(self._families.values()):
                own = [name for name, family in self._families.items() if family == models]
                rows = pd.concat(self.each[name].last_table.assign(model=name) for name in own)
                yield f"{models} differ only by seed. {' '.join(self.probe.across_seeds(rows))}"
            return
        summary, heading = self._summary(), self.probe.wording.heading
        if RANK in summary:
            yield (
                "Head numbers do not correspond between seeds. The spread sets heads of the same "
                "rank in their layer side by side: the highest with the highest, and so on."
            )
            summary = summary[summary[RANK] == 1]
        for models, rows in summary.groupby("models", sort=False):
            labels = list(rows.columns.drop(["models", RANK, *SPREAD], errors="ignore"))
            which = ""
            if len(rows) > _MOST_SENTENCES:
                rows = rows.loc[rows["seed_mean"].abs().nlargest(_MOST_SENTENCES).index]
                which = f", in the {_MOST_SENTENCES} places where it is largest"
            values = (
                f"{name}{': ' if name else ''}{cell_text(mean)} ± {cell_text(std)} ({seeds} seeds)"
                for name, (seeds, mean, std) in zip(
                    row_names(rows, labels, heading),
                    rows[SPREAD].itertuples(index=False),
                    strict=True,
                )
            )
            what = f"highest {self._heading} in a layer" if RANK in rows else self._heading
            yield (
                f"{models} differ only by seed. This is the {what}{which}, as a mean ± a standard "
                f"deviation over seeds: {'; '.join(values)}."
            )

    def sections(self) -> Iterator[Section]:
        """Give the page's sections: an overview, or else the spread and each model's own."""
        if self._overview:
            yield from self._overview.sections
            return
        if self._spread is not None:
            summary = self._summary()
            caption = f"The mean and standard deviation of the {self._heading} over seeds."
            if RANK in summary:
                summary = summary.sort_values(RANK, kind="stable")
            if len(summary) > _MOST_ROWS:
                caption += f" These are the first {_MOST_ROWS} rows, and the table has all."
            shown = summary.head(_MOST_ROWS).rename(columns=self.probe.wording.heading)
            yield Section("How much do the seeds differ?", caption, table=shown)
        for name, result in self.each.items():
            for section in result.sections():
                yield replace(section, title=f"{name}: {section.title}", anchor="")

    def as_page(self) -> Page:
        """Give the page, with its findings and figures."""
        footer = {
            title if title == name else f"{title}: {name}": facts
            for name, result in self.each.items()
            for title, facts in result.footer.items()
        }
        names = (
            ", ".join(self.each) if len(self.each) <= _MOST_NAMED else f"{len(self.each)} models"
        )
        opening = self._findings({name: each.opening for name, each in self.each.items()})
        title = f"{self.probe.name}: {names}"
        return Page(title, opening, list(self.sections()), footer, self._about_tasks())

    def _about_tasks(self) -> list[str]:
        """A paragraph for each task. Of many, one is described, with what sets the others apart."""
        tasks = {name: each.task for name, each in self.each.items() if each.task}
        about = list(dict.fromkeys(map(about_task, tasks.values())))
        if len(about) <= _MOST_NAMED:
            return about
        settings = pd.DataFrame([flatten({"task": each.dump()}) for each in tasks.values()])
        differing = settings.columns[settings.map(str).nunique() > 1]
        return [
            f"The models' prompts differ in {listed(differing)}. This paragraph describes those "
            f"of {next(iter(tasks))}. {about[0]}"
        ]


def _without_head_numbers(labels: pd.DataFrame) -> pd.DataFrame:
    kept = labels.drop(columns=list(_HEAD_COLUMNS), errors="ignore")
    for name in kept.select_dtypes(exclude=["number", "bool"]):
        kept[name] = kept[name].replace(_HEAD_IN_NAME, " head", regex=True)
    return kept


def _columns(table: pd.DataFrame) -> list[pd.Series]:
    return [column for _, column in table.items()]
