"""Which function class does a model of several assume?"""

from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd
import plotly.graph_objects as go
import torch

from mechicl.errors import NotApplicable
from mechicl.evaluation.estimates import Estimate, RunningMean
from mechicl.evaluation.intervals import POSITIVE
from mechicl.evaluation.predictors import PredictorLike, estimator
from mechicl.evaluation.suites import build_tests
from mechicl.hooks import measurement
from mechicl.predictor import Predictor
from mechicl.probes.behaviour.comparison import (
    FAR,
    guess,
    open_rivals,
    ranking,
    regression_task,
)
from mechicl.probes.behaviour.on_text import predictor_probe
from mechicl.probes.wording import Wording
from mechicl.report import curves
from mechicl.table_text import cell_text
from mechicl.tasks import Mixture, Task
from mechicl.tasks.regression.baselines import class_estimators


def _last_quarter(points: int) -> int:
    return int(0.75 * points)


def preference_summary(table: pd.DataFrame) -> pd.DataFrame:
    """For each test, over the last quarter of the prompt: the closest rivals, and the best one."""
    rows = []
    is_late = table["k"] >= _last_quarter(table["k"].max() + 1)
    for test, late in table[is_late].groupby("test", sort=False):
        closest = " or ".join(late.loc[late["closest_late"], "rival"].unique())
        means = late.groupby("rival")[["gap", "error"]].mean()
        rows.append((test, closest, means["error"].idxmin(), means["gap"].min()))
    return pd.DataFrame(rows, columns=["test", "closest", "lowest_error", "gap"])


def preference_findings(table: pd.DataFrame) -> Iterator[str]:
    for row in preference_summary(table).itertuples():
        far = " No rival is close." if row.gap > FAR else ""
        yield (
            f"On {row.test}, with a long context, the model is closest to {row.closest} (gap "
            f"{cell_text(row.gap)}).{far} The lowest error is {row.lowest_error}'s."
        )


def _draw(table: pd.DataFrame) -> list[go.Figure]:
    return curves(table, "k", "gap", "rival", "test", log_y=True)


_WORDING = Wording(
    "Which function class does the model assume?",
    "Each panel tests one class of functions. Each line is a rival that knows only one class, and "
    "its gap is the squared difference between its predictions and the model's. The lowest line is "
    "the rival that the model follows. Bands are 95% intervals.",
    {
        "test": "test",
        "rival": "rival",
        "k": "examples in context",
        "gap": "gap",
        "error": "the rival's error",
    },
)


@predictor_probe(draw=_draw, findings=preference_findings, wording=_WORDING)
@measurement
def class_preference(
    subject: Predictor,
    *,
    rivals: Sequence[PredictorLike] = (),
    tests: Sequence[str] = (
        "linear",
        "quadratic",
        "square-root",
        "cubic",
        "linear-quadratic",
        "sigmoid-net",
    ),
    task: Task | None = None,
    prompts: int = 64,
    seed: int = 0,
) -> pd.DataFrame:
    """Find which class of functions a model assumes after training on several.

    Returns a row for each `test`, `rival` and number of examples `k`. The model follows the rival
    with the lowest `gap`, which is their squared difference. `error` is the rival's own, in the
    same unit. By default the `rivals` are each class's estimator, but runs that were trained on one
    class each are better.
    """
    task = regression_task(subject, task)
    if rivals:
        opened = open_rivals(rivals, task)
    elif isinstance(task.function, Mixture):
        members = {each.kind: class_estimators(each) for each in task.function.of}
        if not all(members.values()):
            raise NotApplicable("A class of this mixture has no estimator. Name the rivals.")
        opened = {kind: estimator(names[0], task) for kind, names in members.items()}
    else:
        raise NotApplicable("This probe needs a model trained on a mixture, or named rivals.")
    tables = []
    for test in build_tests(tests, task):
        means = RunningMean()
        for block in test.blocks(prompts, seed):
            theirs = torch.stack([guess(rival, block) for rival in opened.values()], dim=1)
            against = torch.stack([guess(subject, block), block.ys[..., 0]], dim=1)
            means.add((theirs[:, :, None] - against[:, None]).square() / test.task.error_scale)
        result = means.result()
        late = Estimate(result.draws[:, :, 0, _last_quarter(task.points) :].mean(-1))
        closest = ranking(list(opened), late).set_index("candidate")["tied"]
        for index, name in enumerate(opened):
            columns = {"test": test.name, "rival": name, "k": np.arange(task.points)}
            errors = {"error": result.draws[0, index, 1].numpy(), "closest_late": closest[name]}
            tables.append(
                pd.DataFrame(columns | result[index, 0].columns("gap", within=POSITIVE) | errors)
            )
    return pd.concat(tables, ignore_index=True)
