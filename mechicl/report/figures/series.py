"""Curves and dot plots: a series for each value of a column, with its intervals."""

from collections.abc import Iterator, Sequence
from math import log10
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from mechicl.errors import unknown
from mechicl.evaluation.intervals import Range
from mechicl.report.figures.axes import log_axis_at, value_axis
from mechicl.report.figures.columns import require_columns, require_one_row_each, with_interval
from mechicl.report.figures.data import true_values
from mechicl.report.figures.look import (
    BREAK,
    DASHES,
    GREY,
    SYMBOLS,
    colour,
    figure,
    label_size,
    text,
    wrapped,
)
from mechicl.report.headings import Headings, heading
from mechicl.table_text import cell_text, interval_text

_MARK = {
    "name": "interval runs off the plot",
    "mode": "markers",
    "hoverinfo": "skip",
    "showlegend": False,
}
_KEY = {"symbol": "triangle-up-open", "size": 8, "color": "#333333"}
_CURVES_HEIGHT = 240
_LEGEND_ROW = 20


def groups(table: pd.DataFrame, column: str | None) -> Iterator[tuple[Any, pd.DataFrame]]:
    return iter(table.groupby(column, sort=False)) if column else iter([("", table)])


def label_of(table: pd.DataFrame, column: str | None, value: Any, headings: Headings) -> str:
    """A panel's or a series' name. A bare number says what it counts."""
    if column and pd.api.types.is_numeric_dtype(table[column]):
        shown = f"{value:g}" if isinstance(value, float) else value
        return f"{heading(column, headings)} {shown}"
    return str(value)


def _panels(
    table: pd.DataFrame, facet: str | None, by: str | None, order: Sequence[Any], headings: Headings
) -> Iterator[tuple[str, list[tuple[int, str, pd.DataFrame]]]]:
    """For each panel, its series, numbered alike in every panel."""
    names = list(dict.fromkeys([*order, *(name for name, _ in groups(table, by))]))
    for title, panel in groups(table, facet):
        series = [
            (names.index(name), wrapped(label_of(table, by, name, headings)), rows)
            for name, rows in groups(panel, by)
        ]
        if series:
            yield label_of(table, facet, title, headings), series


def _hover(rows: pd.DataFrame, label: str, value: str, headings: Headings) -> dict[str, Any]:
    """The table's own numbers, wherever the plot had to draw them."""
    ends = zip(rows["low"], rows["high"], strict=True) if "low" in rows else [None] * len(rows)
    label_title, value_title, lines = heading(label, headings), heading(value, headings), []
    for place, number, bounds in zip(rows[label], rows[value], ends, strict=True):
        parts = [f"{label_title}: {cell_text(place)}", f"{value_title}: {cell_text(number)}"]
        if bounds and not pd.isna(bounds[0]):
            parts.append(f"95% interval: {interval_text(*bounds)}")
        lines.append("<br>".join(map(text, parts)))
    return {"hovertext": lines, "hoverinfo": "text+name"}


def _band(
    xs: pd.Series, ys: pd.Series, ends: pd.DataFrame, drawn: Range, shade: str
) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """The band, and marks where an end is off the plot. Shading those would hide every curve."""
    below, above = (ends["low"] < drawn[0]) & (ys > drawn[0]), ends["high"] > drawn[1]
    edge = np.concatenate([ends["low"].mask(below, ys), ends["high"].mask(above, ys)[::-1]])
    band = {"x": np.concatenate([xs, xs[::-1]]), "y": edge.clip(*drawn), "opacity": 0.15}
    band |= {"fill": "toself", "fillcolor": shade, "mode": "none", "hoverinfo": "skip"}
    marks = [
        _MARK
        | {"x": xs[off].to_numpy(), "y": ys[off].to_numpy()}
        | {"marker": _KEY | {"symbol": symbol, "color": shade}}
        for off, symbol in ((below, "triangle-down-open"), (above, "triangle-up-open"))
        if off.any()
    ]
    return band, marks


def _room(plot_height: int, series: Sequence[Any], by: str | None) -> dict[str, Any]:
    """A height with room for the legend. A page adds more if that is too little."""
    columns = 2 if max(len(name) for _, name, _ in series) < 30 else 1
    lines = sum(1 + name.count(BREAK) for _, name, _ in series)
    legend = _LEGEND_ROW * (lines // columns + 1) if by else 0
    return {"height": plot_height + 116 + legend, "meta": {"plot_height": plot_height}}


def curves(
    table: pd.DataFrame,
    x: str,
    y: str,
    by: str | None = None,
    facet: str | None = None,
    *,
    log_x: bool = False,
    log_y: bool = False,
    headings: Headings = None,
    order: Sequence[Any] = (),
) -> list[go.Figure]:
    """Draw the column `y` against `x`, and return a Plotly figure for each value of `facet`.

    Each value of `by` has a line. The band around it is the interval of `y`, from columns such as
    `accuracy_low` and `accuracy_high`, or from `low` and `high` unless those bound another column.
    `headings` gives the words for columns, where the usual ones do not fit. Series take their
    colours in `order`, so that figures of different tables can agree.
    """
    require_columns(table, x, y, by, facet)
    table, figures = with_interval(table, y), []
    for title, series in _panels(table, facet, by, order, headings):
        traces, marks, shown = [], [], pd.concat([rows for _, _, rows in series])
        axis = value_axis(shown, y, log_y)
        for index, name, rows in series:
            require_one_row_each(rows, [x])
            heights = axis.place(rows[y])
            if "low" in rows and rows["low"].notna().all():
                band, its_marks = _band(rows[x], heights, rows, axis.reach, colour(index))
                traces.append(band | {"legendgroup": name, "showlegend": False})
                marks += [mark | {"legendgroup": name} for mark in its_marks]
            line = {"x": rows[x].to_numpy(), "y": heights.to_numpy(), "name": name}
            line |= true_values(rows, y, "y", heading(by or "", headings)) | _hover(
                rows, x, y, headings
            )
            line["mode"] = "lines+markers" if len(rows) <= 16 else "lines"
            line["line"] = {"color": colour(index), "dash": DASHES[index % len(DASHES)]}
            traces.append(line | {"legendgroup": name, "showlegend": bool(by)})
        if marks:
            marks.append(_MARK | {"x": [None], "y": [None], "showlegend": True, "marker": _KEY})
        layout = {"xaxis": log_axis_at(shown[x]) if log_x else {}, "yaxis": axis.layout}
        layout |= _room(_CURVES_HEIGHT, series, by)
        drawn = figure(traces + marks, x, y, title, headings=headings, **layout)
        drawn.layout.yaxis.title.text = axis.title(drawn.layout.yaxis.title.text)
        figures.append(drawn)
    return figures


def dots(
    table: pd.DataFrame,
    label: str,
    value: str,
    by: str | None = None,
    facet: str | None = None,
    *,
    log: bool = False,
    headings: Headings = None,
    order: Sequence[Any] = (),
) -> list[go.Figure]:
    """Draw the column `value` as dots, and return a Plotly figure for each value of `facet`.

    Each `label` has a row, with a dot for each `by` and a bar for its interval. Intervals,
    `headings` and `order` are as in `curves`.
    """
    require_columns(table, label, value, by, facet)
    table, figures = with_interval(table, value), []
    for title, series in _panels(table, facet, by, order, headings):
        traces, shown = [], pd.concat([rows for _, _, rows in series])
        axis = value_axis(shown, value, log)
        for index, name, rows in series:
            centre = axis.place(rows[value]).to_numpy()
            trace = {"x": centre, "y": rows[label].map(wrapped).tolist(), "name": name}
            trace |= true_values(rows, value, "x", heading(by or "", headings))
            trace |= _hover(rows, label, value, headings)
            symbol: Any = SYMBOLS[index % len(SYMBOLS)]
            if (is_open := _has_open_end(rows)).any():
                symbol = np.where(is_open, f"{symbol}-open", symbol).tolist()
            trace["marker"] = {"color": colour(index), "symbol": symbol, "size": 8}
            if "low" in rows:
                low, high = (rows[end].clip(*axis.reach) for end in ("low", "high"))
                trace["error_x"] = {"array": high - centre, "arrayminus": centre - low, "width": 0}
            traces.append(trace | {"mode": "markers", "orientation": "h", "showlegend": bool(by)})
        names = shown[label].map(wrapped).unique()
        label_width, label_height = label_size(names)
        layout = _room(max(80, len(names) * (label_height + 4 * len(series))), series, by)
        layout["meta"]["min_width"] = 220 + label_width
        layout |= {"scattermode": "group", "scattergap": 0.4, "xaxis": axis.layout}
        layout["yaxis"] = {"type": "category", "range": [len(names) - 0.5, -0.5], "dtick": 1}
        drawn = figure(traces, value, "", title, headings=headings, **layout)
        drawn.layout.xaxis.title.text = axis.title(drawn.layout.xaxis.title.text)
        if _has_open_end(shown).any():
            drawn.layout.xaxis.title.text += "<br><sup>a hollow dot's interval has no end</sup>"
        figures.append(drawn)
    return figures


def _has_open_end(rows: pd.DataFrame) -> pd.Series:
    """A bar that stops at the frame would look finite."""
    return np.isinf(rows.filter(["low", "high"]).astype(float)).any(axis=1)


def add_level(
    drawn: go.Figure, value: float, name: str = "", *, axis: str = "y", dash: str = "dot"
) -> go.Figure:
    """Draw a labelled grey line where `axis` has `value`, such as chance or a reference's loss.

    The figure is changed in place, and returned.
    """
    if axis not in ("x", "y"):
        raise unknown("axis", axis, "xy")
    across = "x" if axis == "y" else "y"
    is_log = drawn.layout[f"{axis}axis"].type == "log"
    if not np.isfinite(value) or (is_log and value <= 0):
        return drawn
    ends: dict[str, Any] = {f"{axis}0": value, f"{axis}1": value, f"{across}0": 0, f"{across}1": 1}
    ends[f"{across}ref"] = "paper"
    line = {"color": GREY, "width": 1, "dash": dash}
    drawn.add_shape(type="line", name=text(name or "level"), line=line, **ends)
    if name:
        # Plotly places annotations, unlike shapes, by their logarithm.
        place = {axis: log10(value) if is_log else value, across: 1, f"{across}ref": "paper"}
        corner = {"xanchor": "right" if axis == "y" else "center", "yanchor": "bottom"}
        font = {"size": 11, "color": "#555555"}
        drawn.add_annotation(text=text(name), showarrow=False, font=font, **place, **corner)
    return drawn
