"""What a probe's table over snapshots shows: which series change and when, beside the loss."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from mechicl.evaluation.columns import bounds_of
from mechicl.probes.registry import Probe
from mechicl.probes.tables import measure_of, row_names
from mechicl.probes.wording import listed
from mechicl.report import Section, add_level, curves
from mechicl.table_text import cell_text as number

_MOST_NAMED, _MOST_TOLD, _MOST_GREY = 8, 4, 200
# A series is named if it changes by this share of the largest change.
_NOTICEABLE = 0.1
# A series has fallen back if it ends having lost this share of its change.
_FALLEN_BACK = 0.25
_GREY, _LOSS = "#bbbbbb", "training loss"


@dataclass(frozen=True)
class OverTraining:
    """`table` has a `step` column, and `losses` has the run's `step` and `loss`."""

    probe: Probe
    table: pd.DataFrame
    losses: pd.DataFrame

    @cached_property
    def _measure(self) -> str | None:
        return self.probe.value or measure_of(self.table.drop(columns="step"))

    @cached_property
    def _heading(self) -> str:
        return self.probe.wording.heading(self._measure or "")

    @cached_property
    def _labels(self) -> list[str]:
        """The words and counts that name a series. It is the mean over all that remains."""
        columns = list(self.table.columns)
        if self.probe.labels is None:
            before = columns[: columns.index(self._measure)]
            candidates = [name for name in columns if name in (*before, "test")]
        else:
            candidates = [name for name in self.probe.labels if name in columns]
        words_and_counts = self.table[candidates].select_dtypes(exclude="float")
        return [name for name in words_and_counts if name != "k"]

    @cached_property
    def _lines(self) -> pd.Series:
        """The name of each row's series."""
        if self.probe.lines:
            return self.probe.lines(self.table)
        return row_names(self.table, self._labels, self.probe.wording.heading)

    def _by_step(self, column: str) -> pd.DataFrame:
        """A row for each snapshot, and a column for each series."""
        values, names = self.table[column].astype(float), self._lines.replace("", self._heading)
        means = values.groupby([self.table["step"], names]).mean()
        return means.unstack().reindex(self.table.attrs["steps"])

    @cached_property
    def _series(self) -> pd.DataFrame:
        if not self._measure or self.table.empty or self._lines.isna().all():
            return pd.DataFrame()
        series = self._by_step(self._measure).replace([np.inf, -np.inf], np.nan)
        return series.dropna(axis=1, how="all")

    @cached_property
    def changing(self) -> list[str]:
        """The series that change at any time, the largest change first."""
        series, least_rise = self._series, self.probe.least_rise
        if len(series) < 2:
            return []
        # What is not there at first, such as a head that is yet to be found, starts from nothing.
        change = series - series.iloc[0].fillna(0)
        if least_rise is not None:
            rises = (series - series.cummin()).max().sort_values(ascending=False, kind="stable")
            return list(rises.index[rises >= least_rise])
        sizes = change.abs().where(self._beyond_noise()).max().dropna()
        return list(sizes[sizes > _NOTICEABLE * sizes.max()].nlargest(_MOST_NAMED).index)

    def _beyond_noise(self) -> pd.DataFrame:
        """Where a series' interval is clear of its first one."""
        bounds = bounds_of(self.table.drop(columns="step"), self._measure or "")
        if not bounds:
            return self._series.notna()
        low, high = (self._by_step(end)[self._series.columns] for end in bounds)
        return ~((low <= high.iloc[0]) & (high >= low.iloc[0]))

    def findings(self) -> Iterator[str]:
        if self._series.empty:
            return
        if len(self._series) < 2:
            yield "Only one snapshot could be measured, which cannot tell when anything formed."
        elif not self.changing and self.probe.least_rise is not None:
            yield f"No head's {self._heading} rises by {self.probe.least_rise:g} at any snapshot."
        elif not self.changing:
            yield f"These prompts do not show that training moves the {self._heading}."
        yield from map(self._story, self.changing[:_MOST_TOLD])
        if others := self.changing[_MOST_TOLD:]:
            verb = "changes" if self.probe.least_rise is None else "rises"
            yield f"It also {verb} for {listed(others)}."

    def _story(self, name: str) -> str:
        values = self._series[name].dropna()
        subject = f"The {self._heading}" + ("" if name == self._heading else f" for {name}")
        start, end = values.index[0], values.index[-1]
        if start != self._series.index[0]:
            story = f"{subject} is first found at step {start:,}, where it is "
            story += number(values[start])
        else:
            jumps = values.diff().dropna()
            if jumps.empty:
                return (
                    f"{subject} is {number(values[start])} at step {start:,}, and not found later."
                )
            after = (jumps.abs() if self.probe.least_rise is None else jumps).idxmax()
            before = values.index[values.index.get_loc(after) - 1]
            story = (
                f"{subject} {'rises' if jumps[after] > 0 else 'falls'} most between steps "
                f"{before:,} and {after:,}, from {number(values[before])} to "
                f"{number(values[after])}"
            )
        peak, change = values.idxmax(), values.max() - values.min()
        if start < peak < end and values[peak] - values[end] > _FALLEN_BACK * change:
            return (
                f"{story}. It peaks at step {peak:,}, and is back at {number(values[end])} by step "
                f"{end:,}."
            )
        if end != self._series.index[-1]:
            return f"{story}. It is not found after step {end:,}."
        return f"{story}."

    def section(self) -> Section:
        figures = [self._figure()] if len(self._series.columns) or len(self.losses) else []
        return Section("When did it form?", " ".join(self._caption()), figures)

    def _caption(self) -> Iterator[str]:
        if self._series.empty:
            yield "This is the training loss. The probe found nothing to draw beside it."
            return
        loss = " The training loss is below it, on the same steps." if len(self.losses) else ""
        yield f"The figure shows the {self._heading} at each snapshot.{loss}"
        if self.table[["step"]].assign(line=self._lines).dropna().duplicated().any():
            yield "Each point is the mean of the rows that the probe gives for its line."
        if self._unnamed and self.probe.least_rise is not None:
            yield (
                f"Every head whose score rises by {self.probe.least_rise:g} at any time has a "
                "colour and a name."
            )
        elif self._unnamed:
            yield f"{_MOST_NAMED} lines have a name: those that change most, and then the largest."
        if self._unnamed:
            yield f"The other {len(self._unnamed):,} are {'grey' if self._grey else 'left out'}."
        if self._is_log and 0 in self._series.index:
            yield "Step 0 has no place on a log axis."
        if "untrained" in self.table:
            steps = self.table.loc[self.table["untrained"] != "", "step"]
            if steps.any():
                yield (
                    f"Up to step {steps.max():,}, the prompts reach positions or dimensions that "
                    "the snapshot had not trained on."
                )

    @cached_property
    def _named(self) -> list[str]:
        series = self._series
        if self.probe.least_rise is not None:
            return self.changing
        # Where few change, the largest make up the number.
        largest = series.abs().max().sort_values(ascending=False, kind="stable").index
        return list(dict.fromkeys([*self.changing, *largest]))[:_MOST_NAMED]

    @property
    def _unnamed(self) -> list[str]:
        return list(self._series.columns.difference(self._named, sort=False))

    @property
    def _grey(self) -> list[str]:
        return self._unnamed if len(self._unnamed) <= _MOST_GREY else []

    @property
    def _is_log(self) -> bool:
        """With fewer snapshots, the one at step 0 cannot be spared."""
        return sum(step > 0 for step in self.table.attrs["steps"]) >= 3

    def _figure(self) -> go.Figure:
        losses = self.losses.rename(columns={"loss": _LOSS})
        if not [*self._named, *self._grey]:
            return curves(losses, "step", _LOSS, log_x=self._is_log, log_y=True)[0]
        series = self._series.drop(index=0, errors="ignore") if self._is_log else self._series
        points = series[[*self._named, *self._grey]].unstack().reset_index()
        points = points.set_axis(["line", "step", "value"], axis=1)
        headings = {"value": self._heading}
        (drawn,) = curves(points, "step", "value", "line", log_x=self._is_log, headings=headings)
        for trace in drawn.data[len(self._named) :]:
            _as_background(trace)
        # Drawn first, so that the named lines lie on top.
        drawn.data = drawn.data[len(self._named) :] + drawn.data[: len(self._named)]
        if self._is_log:
            drawn.update_xaxes(dtick=1, tickformat=",")  # the loss spans more steps than these
        drawn.update_layout(height=400 + 20 * (len(self._named) // 4), showlegend=True)
        if "chance" in self.table and self.table["chance"].nunique() == 1:
            add_level(drawn, self.table["chance"].iloc[0], "chance")
        if len(losses):
            _add_below(drawn, losses[losses["step"] > 0])
        return drawn


def _as_background(trace: go.Scatter) -> None:
    """The legend leaves it out, and hovering names it."""
    trace.update(
        line={"color": _GREY, "dash": "solid", "width": 1},
        mode="lines",
        showlegend=False,
    )


def _add_below(drawn: go.Figure, losses: pd.DataFrame) -> None:
    """A second panel for the loss, which shares the first one's axis of steps."""
    (own,) = curves(losses, "step", _LOSS, log_y=losses[_LOSS].max() > 10 * losses[_LOSS].min())
    drawn.add_trace(own.data[0].update(yaxis="y2", name=_LOSS, line={"color": "#333333"}))
    drawn.update_layout(
        height=drawn.layout.height + 140,
        meta={"plot_height": 400},
        xaxis={"anchor": "y2"},
        yaxis={"domain": [0.38, 1]},
        yaxis2=own.layout.yaxis.update(domain=[0, 0.3], anchor="x"),
    )
