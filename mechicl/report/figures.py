"""Figures from tidy tables, in the one look that all pages share."""

from collections.abc import Iterator, Mapping
from html import escape
from math import ceil
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from mechicl.evaluation.intervals import Range

# Okabe and Ito's palette. Dashes and symbols repeat the distinction without colour.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#333333", "#999999")
DASHES = ("solid", "dash", "dot", "dashdot", "longdash")
SYMBOLS = ("circle", "square", "diamond", "triangle-up", "x")
LOG_FLOOR = 1e-6
_AXIS = {"gridcolor": "#e8e8e8", "zerolinecolor": "#bbbbbb", "automargin": True}
TEMPLATE = go.layout.Template(
    layout={
        "font": {"family": "system-ui, sans-serif", "size": 13, "color": "#222222"},
        "colorway": COLOURS,
        "plot_bgcolor": "white",
        "margin": {"l": 60, "r": 16, "t": 40, "b": 48},
        "title": {"font": {"size": 14}, "x": 0.5},
        "xaxis": _AXIS | {"exponentformat": "power", "title": {"standoff": 8}},
        "yaxis": _AXIS | {"exponentformat": "power", "title": {"standoff": 8}},
        "legend": {"orientation": "h", "yref": "container", "y": 0, "yanchor": "bottom"},
    }
)
_MARK = {"name": "end off the plot", "mode": "markers", "hoverinfo": "skip", "showlegend": False}
_KEY = {"symbol": "triangle-up-open", "size": 11, "color": "#333333"}
_AXIS_TITLES = {"k": "examples in context"}


def text(label: object) -> str:
    """Plotly reads a subset of HTML in labels, and users' names must stay text."""
    return escape(str(label), quote=False)


def figure(traces: list[Any], x: str, y: str, title: object = "", **layout: Any) -> go.Figure:
    result = go.Figure(traces, {"template": TEMPLATE, "height": 380, "title": text(title)})
    titles = [text(_AXIS_TITLES.get(name, name.replace("_", " "))) for name in (x, y)]
    return result.update_layout(xaxis_title=titles[0], yaxis_title=titles[1], **layout)


def _groups(table: pd.DataFrame, column: str | None) -> Iterator[tuple[Any, pd.DataFrame]]:
    return iter(table.groupby(column, sort=False)) if column else iter([("", table)])


def _series(
    table: pd.DataFrame, facet: str | None, by: str | None
) -> Iterator[tuple[Any, list[tuple[int, str, pd.DataFrame]]]]:
    """For each panel, its series, numbered alike in every panel."""
    order = {name: index for index, (name, _) in enumerate(_groups(table, by))}
    for title, panel in _groups(table, facet):
        yield title, [(order[name], text(name), rows) for name, rows in _groups(panel, by)]


def _log_axis(log: bool, values: pd.Series) -> dict[str, Any]:
    """A log axis if it is wanted and the values span a decade."""
    if not (log and values.max() > 10 * max(values.min(), LOG_FLOOR)):
        return {}
    if values.max() > 100 * max(values.min(), LOG_FLOOR):
        return {"type": "log", "dtick": 1}
    return {"type": "log", "dtick": "D2", "tickformat": "~g", "minorloglabels": "complete"}


def _value_axis(shown: pd.DataFrame, value: str, log: bool) -> tuple[dict[str, Any], Range]:
    """The axis, and how far intervals are drawn. An open or distant end runs off the plot."""
    values = shown[value].clip(LOG_FLOOR if log else None)
    axis, smallest, largest = _log_axis(log, values), values.min(), values.max()
    if axis:
        floor, ceiling, beyond = smallest / 30, largest * 30, largest * 100
    else:
        reach = max(largest - smallest, abs(largest), abs(smallest)) or 1.0
        floor, ceiling, beyond = smallest - reach, largest + reach, largest + 2 * reach
    if "low" in shown and ((shown["low"] < floor) | (shown["high"] > ceiling)).any():
        axis["autorangeoptions"] = {"clipmin": floor, "clipmax": ceiling}
    return axis, (LOG_FLOOR if log else floor - (beyond - ceiling), beyond)


def _band(
    xs: pd.Series, ys: pd.Series, ends: pd.DataFrame, drawn: Range, colour: str
) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """The band, and marks where an end is off the plot. Shading those would hide every curve."""
    below, above = (ends["low"] < drawn[0]) & (ys > drawn[0]), ends["high"] > drawn[1]
    edge = np.concatenate([ends["low"].mask(below, ys), ends["high"].mask(above, ys)[::-1]])
    band = {"x": np.concatenate([xs, xs[::-1]]), "y": edge.clip(*drawn), "opacity": 0.15}
    band |= {"fill": "toself", "fillcolor": colour, "mode": "none", "hoverinfo": "skip"}
    marks = [
        _MARK
        | {"x": xs[off].to_numpy(), "y": ys[off].to_numpy()}
        | {"marker": _KEY | {"symbol": symbol, "color": colour}}
        for off, symbol in ((below, "triangle-down-open"), (above, "triangle-up-open"))
        if off.any()
    ]
    return band, marks


def curves(
    table: pd.DataFrame,
    x: str,
    y: str,
    by: str | None = None,
    facet: str | None = None,
    *,
    log_x: bool = False,
    log_y: bool = False,
) -> list[go.Figure]:
    """A line for each `by`, in a panel for each `facet`. Columns `low` and `high` give a band."""
    floor, figures = LOG_FLOOR if log_y else None, []
    for title, series in _series(table, facet, by):
        traces, marks, shown = [], [], pd.concat([rows for _, _, rows in series])
        y_axis, drawn = _value_axis(shown, y, log_y)
        for index, name, rows in series:
            colour = COLOURS[index % len(COLOURS)]
            if "low" in rows and rows["low"].notna().all():
                band, its_marks = _band(rows[x], rows[y].clip(floor), rows, drawn, colour)
                traces.append(band | {"legendgroup": name, "showlegend": False})
                marks += [mark | {"legendgroup": name} for mark in its_marks]
            line = {"x": rows[x].to_numpy(), "y": rows[y].clip(floor).to_numpy(), "name": name}
            line["mode"] = "lines+markers" if len(rows) <= 16 else "lines"
            line["line"] = {"color": colour, "dash": DASHES[index % len(DASHES)]}
            traces.append(line | {"legendgroup": name, "showlegend": bool(by)})
        axes = {"xaxis": _log_axis(log_x, shown[x]), "yaxis": y_axis}
        if marks:
            marks.append(_MARK | {"x": [None], "y": [None], "showlegend": True, "marker": _KEY})
        figures.append(figure(traces + marks, x, y, title, **axes))
    return figures


def dots(
    table: pd.DataFrame,
    label: str,
    value: str,
    by: str | None = None,
    facet: str | None = None,
    *,
    log: bool = False,
) -> list[go.Figure]:
    """A row for each `label`, with a dot for each `by` and a bar from `low` to `high`."""
    floor, figures = LOG_FLOOR if log else None, []
    for title, series in _series(table, facet, by):
        traces, shown = [], pd.concat([rows for _, _, rows in series])
        x_axis, drawn = _value_axis(shown, value, log)
        for index, name, rows in series:
            centre = rows[value].clip(floor).to_numpy()
            trace = {"x": centre, "y": rows[label].map(text).tolist(), "name": name}
            trace["marker"] = {
                "color": COLOURS[index % len(COLOURS)],
                "symbol": SYMBOLS[index % len(SYMBOLS)],
                "size": 8,
            }
            if "low" in rows:
                above, below = rows["high"].clip(*drawn) - centre, centre - rows["low"].clip(*drawn)
                trace["error_x"] = {"array": above, "arrayminus": below, "width": 0}
            traces.append(trace | {"mode": "markers", "orientation": "h", "showlegend": bool(by)})
        layout = {
            "height": 150 + shown[label].nunique() * (16 + 4 * len(series)),
            "scattermode": "group",
            "scattergap": 0.4,
            "xaxis": x_axis,
            "yaxis": {"type": "category", "autorange": "reversed"},
        }
        figures.append(figure(traces, value, "", title, **layout))
    return figures


def heatmaps(
    table: pd.DataFrame,
    x: str,
    y: str,
    value: str,
    facet: str | None = None,
    limits: tuple[float, float] | None = None,
) -> list[go.Figure]:
    """Panels on one colour scale, which diverges from white if any value is clearly negative."""
    largest = float(table[value].abs().max()) or 1.0
    low, high = limits or (-largest if table[value].min() < -0.05 * largest else 0, largest)
    shown, figures = "%{z:.2f}" if largest >= 0.1 else "%{z:.1e}", []
    for title, panel in _groups(table, facet):
        grid = panel.pivot(index=y, columns=x, values=value)
        grid = grid.reindex(index=panel[y].unique(), columns=panel[x].unique())
        trace = go.Heatmap(
            z=grid.to_numpy(),
            x=[text(name) for name in grid.columns],
            y=[text(name) for name in grid.index],
            zmin=low,
            zmax=high,
            colorscale="RdBu_r" if low < 0 else "Blues",
            colorbar={
                "title": {"text": text(value.replace("_", " ")), "side": "right"},
                "thickness": 12,
            },
            texttemplate=shown if grid.shape[1] <= 12 and grid.size <= 150 else None,
            hovertemplate=f"{y} %{{y}}, {x} %{{x}}: %{{z:.4g}}<extra></extra>",
            hoverongaps=False,
        )
        # An odd step between ticks labels both x and y tokens.
        axis: Mapping[str, Any] = {"type": "category", "showgrid": False}
        layout = {
            "xaxis": {**axis, "dtick": ceil(grid.shape[1] / 30) | 1},
            "yaxis": {**axis, "autorange": "reversed"},
        }
        figures.append(figure([trace], x, y, title, height=140 + 28 * min(len(grid), 24), **layout))
    return figures
