"""The explorer's plots, as dictionaries: plotly's objects would take a quarter of a redraw."""

from typing import Any

import torch
from torch import Tensor

from mechicl.estimators import LeastSquares
from mechicl.evaluation.curve import prediction_curve
from mechicl.predictor import Predictor
from mechicl.report.figures import COLOURS, LOG_FLOOR, TEMPLATE
from mechicl.viewer.shown import Shown

_GRID = 33
_TEMPLATE = TEMPLATE.to_plotly_json()


def by_length(errors: Tensor) -> dict[str, Any]:
    heights = errors.nan_to_num(0).clamp(min=LOG_FLOOR).tolist()
    line = {"y": heights, "mode": "lines+markers", "name": "error"}
    return _plot([line], "examples in context", "squared error", type="log")


def plane(
    shown: Shown,
    predictor: Predictor,
    k: int,
    attention: Tensor,
    predicted: float,
    bounds: list[float],
) -> dict[str, Any]:
    """Curves are predictions from the k points before the query."""
    x, y = shown.xs[0, :, 0], shown.ys[0, :, 0].nan_to_num(0.0)
    margin = 0.1 * float(x.max() - x.min()) or 1.0
    grid = torch.linspace(float(x.min()) - margin, float(x.max()) + margin, _GRID)
    xs, ys = (values[None, : k + 1, None] for values in (x, y))
    lines = {"model": predictor, "least-squares line": LeastSquares(intercept=True)}
    curves = {name: prediction_curve(each, xs, ys, grid)[0] for name, each in lines.items()}
    if shown.truth:
        curves["true function"] = shown.truth(grid[None, :, None])[0]
    traces: list[dict[str, Any]] = [
        {
            "x": grid.tolist(),
            "y": values.tolist(),
            "name": name,
            "mode": "lines",
            "line": {"dash": dash},
        }
        for (name, values), dash in zip(curves.items(), ("solid", "dash", "dot"), strict=False)
    ]
    glow = (attention[:k].abs() / attention.abs().max().clamp(min=1e-9)).sqrt()
    marker = {"size": (6 + 14 * glow).tolist(), "color": glow.tolist(), "cmin": 0, "cmax": 1}
    marker |= {
        "colorscale": [[0, "#ffffff"], [1, COLOURS[4]]],
        "line": {"color": "#555555", "width": 1},
    }
    context = {
        "x": x[:k].tolist(),
        "y": y[:k].tolist(),
        "customdata": attention[:k].tolist(),
        "marker": marker,
    }
    traces.append(
        context
        | {"name": "context", "mode": "markers", "hovertemplate": "attention %{customdata:.3f}"}
    )
    star = {"symbol": "star", "size": 16, "color": "#222222"}
    traces.append(
        {
            "x": [float(x[k])],
            "y": [predicted],
            "name": "prediction",
            "mode": "markers",
            "marker": star,
        }
    )
    if bounds:
        ends = [float(grid[0]), float(grid[-1]), None]
        levels = {
            "x": ends * len(bounds),
            "y": [bound for bound in bounds for _ in ends],
        }
        traces.append(
            levels
            | {
                "name": "boundary values, once trained",
                "mode": "lines",
                "line": {"color": "#999999", "width": 1},
            }
        )
    # Boundary values that lie far off would flatten the curves.
    heights = torch.cat([y[: k + 1], *curves.values()])
    margin = 0.25 * float(heights.max() - heights.min()) or 1.0
    return _plot(
        traces, "x", "y", range=[float(heights.min()) - margin, float(heights.max()) + margin]
    )


def _plot(traces: list[dict[str, Any]], x: str, y: str, **y_axis: Any) -> dict[str, Any]:
    axes = {"xaxis": {"title": {"text": x}}, "yaxis": {"title": {"text": y}} | y_axis}
    return {"data": traces, "layout": {"template": _TEMPLATE, "margin": {"t": 10}} | axes}
