"""Are functions that training left out mistaken for those that it covered?"""

from collections.abc import Iterator

import numpy as np
import pandas as pd
import plotly.graph_objects as go
import torch
from torch import Tensor

from mechicl.errors import NotApplicable
from mechicl.evaluation.estimates import mean_of
from mechicl.hooks import PROMPTS, measurement
from mechicl.predictor import Predictor
from mechicl.probes.behaviour.comparison import guess, late_points, regression_task
from mechicl.probes.behaviour.on_text import predictor_probe
from mechicl.probes.wording import Wording, with_interval
from mechicl.report import curves
from mechicl.seeding import Stream, generator
from mechicl.tasks import FeatureLinear, Holed, Prompts, Task
from mechicl.tasks.draws import normal


def hole_findings(table: pd.DataFrame) -> Iterator[str]:
    row = table[table["radius"] == 0.5].iloc[0]
    yield (
        f"Halfway from the hole's centre, the pull towards its edge is "
        f"{with_interval(row, 'pull')}, where 1 is all the way."
    )
    if not np.isfinite(row["excess"]):
        yield "A hole around the origin has no control, so the test cannot tell this from a bias."
        return
    verdict = "So functions in the hole are pulled towards those of training."
    if row["excess_low"] <= 0:
        verdict = "So no pull that is owed to the hole is shown."
    excess = with_interval(row, "excess", "excess_")
    yield f"Beyond the pull where there is no hole, it is {excess}. {verdict}"


_WORDING = Wording(
    "Are functions that training left out mistaken for those that it covered?",
    "The hole is a ball of coefficients that training never drew. A function is fitted to the "
    "model's predictions. Its pull is 0 if it lies as far from the centre as the true function, "
    "and 1 if it lies on the hole's edge. Any bias gives some pull, so the control is the hole's "
    "mirror image, which training did cover.",
    {
        "radius": "distance from the centre, in radii",
        "pull": "pull",
        "excess": "pull beyond the control's",
    },
)


def _draw(table: pd.DataFrame) -> list[go.Figure]:
    return curves(table, "radius", "pull", headings=_WORDING.columns)


@predictor_probe(draw=_draw, findings=hole_findings, wording=_WORDING)
@measurement
def hole(
    subject: Predictor, *, task: Task | None = None, prompts: int = PROMPTS, seed: int = 0
) -> pd.DataFrame:
    """Test whether functions that training left out are mistaken for those that it covered.

    It needs a task with a held-out ball of coefficients, such as that of lines-hole. Returns a row
    for each `radius` within it. `pull` is 0 if the function that fits the later predictions lies as
    far from the centre as the true one, and 1 if it lies on the edge. Any bias gives some pull, so
    read `excess`, which subtracts the pull in the ball's mirror image.
    """
    task = regression_task(subject, task)
    ball, function = task.coefficients, task.function
    if not (isinstance(ball, Holed) and isinstance(function, FeatureLinear)):
        raise NotApplicable("This test needs a run with held-out coefficients, such as lines-hole.")
    later, centre = late_points(subject, task), torch.tensor(ball.centre)
    if task.points - later.start < len(centre):
        raise NotApplicable(
            "This test fits a function to the later predictions. It needs twice as many points as "
            "coefficients, and a model that was trained on more than the last."
        )
    rng, xs, rows = generator(Stream.TEST, f"hole{seed}"), task.prompts(prompts, seed).xs, []
    features = function.gain() * function.features(xs).double()

    def pull(depth: float, direction: Tensor, side: int) -> Tensor:
        ys = function.outputs(xs, {"w": side * (centre + depth * ball.radius * direction)})[
            ..., None
        ]
        predicted = guess(subject, Prompts(xs, ys, ys))[:, later, None]
        implied = torch.linalg.lstsq(features[:, later], predicted).solution[..., 0]
        return ((implied - side * centre).norm(dim=1) / ball.radius - depth) / (1 - depth)

    for depth in (0.0, 0.25, 0.5, 0.75):
        direction = torch.nn.functional.normalize(normal((prompts, len(centre)), rng), dim=1)
        inside = pull(depth, direction, 1)
        row = {"radius": depth} | mean_of(inside).columns("pull")
        if centre.norm() >= ball.radius:
            row |= mean_of(inside - pull(depth, direction, -1)).columns("excess", "excess_")
        else:  # a hole around the origin overlaps its mirror image, and has no control
            row |= dict.fromkeys(("excess", "excess_low", "excess_high"), torch.nan)
        rows.append(row)
    return pd.DataFrame(rows)
