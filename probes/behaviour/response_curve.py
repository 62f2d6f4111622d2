"""How does the prediction follow a label that grows?"""

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from mechicl.hooks import measurement
from mechicl.predictor import Predictor
from mechicl.probes.behaviour.on_text import predictor_probe
from mechicl.probes.behaviour.responses import PROMPTS, responses_for
from mechicl.report.figures import COLOURS, curves
from mechicl.tasks import Task


def _draw(table: pd.DataFrame) -> list[go.Figure]:
    sign = np.sign(table["label"])
    turned = table[["prediction", "low", "high"]].mul(sign, axis=0)
    turned[["low", "high"]] = np.sort(turned[["low", "high"]], axis=1)
    sizes = table.assign(**turned, label=table["label"].abs()).rename(
        columns={"label": "size of the label"}
    )
    x, unbounded = (
        "size of the label",
        turned["prediction"].max() > sizes["size of the label"].max() / 10,
    )
    figures = curves(sizes, x, "prediction", facet="side", log_x=True, log_y=unbounded)
    shades = {"accurate": COLOURS[2], "flat": COLOURS[4], "chaotic": COLOURS[1]}
    for figure, (_, side) in zip(figures, sizes.groupby("side", sort=False), strict=True):
        for index, (regime, rows) in enumerate(side[side["regime"].isin(shades)].groupby("regime")):
            marker = {"color": shades[regime], "symbol": index, "size": 7}
            figure.add_scatter(
                x=rows[x], y=rows["prediction"], mode="markers", marker=marker, name=regime
            )
        ideal = side[x][side[x] <= 1.2 * side["high"].max()]
        figure.add_scatter(
            x=ideal, y=ideal, name="exact", mode="lines", line={"color": "#777777", "dash": "dot"}
        )
    return figures


@predictor_probe(draw=_draw)
@measurement
def response_curve(
    subject: Predictor, *, task: Task | None = None, prompts: int = PROMPTS, seed: int = 0
) -> pd.DataFrame:
    """The median prediction and its quartiles at each size of label, and the regime there."""
    responses = responses_for(subject, task, prompts, seed)
    return pd.concat([response.table() for response in responses], ignore_index=True)
