"""Which parts of its context does a prediction depend on?"""

from collections.abc import Iterator

import pandas as pd
import plotly.graph_objects as go
import torch
from torch import Tensor

from mechicl.evaluation.estimates import Estimate, mean_of
from mechicl.evaluation.intervals import POSITIVE
from mechicl.hooks import PROMPTS, measurement
from mechicl.predictor import Predictor
from mechicl.probes.behaviour.bank import FACTORS
from mechicl.probes.behaviour.comparison import guess, regression_task
from mechicl.probes.behaviour.on_text import predictor_probe
from mechicl.probes.wording import Wording
from mechicl.report import dots
from mechicl.seeding import Stream, generator
from mechicl.table_text import cell_text as number
from mechicl.tasks import Prompts, Task
from mechicl.tasks.draws import normal, uniform
from mechicl.tasks.regression.suites import widenings


def _reordered(prompts: Prompts, order: Tensor) -> Prompts:
    with_query = torch.nn.functional.pad(order, (0, 1), value=prompts.xs.shape[1] - 1)[..., None]
    xs, ys = (values.take_along_dim(with_query, dim=1) for values in (prompts.xs, prompts.ys))
    return Prompts(xs, ys, ys)


def context_findings(table: pd.DataFrame) -> Iterator[str]:
    change = table.drop_duplicates("context").set_index("context")["change"].map(number)
    yield (
        f"Shuffling the context moves the prediction by {change['shuffled']} (squared, and "
        "relative to the squared label), and keeping only its last 3 points by "
        f"{change['only the last 3']}."
    )
    yield (
        f"Nudging the first 3 labels moves it by {change['first 3 labels nudged']}, and the "
        f"last 3 by {change['last 3 labels nudged']}."
    )


def _draw(table: pd.DataFrame) -> list[go.Figure]:
    return dots(table, "context", "change", "test", log=True, headings=_WORDING.columns)


_WORDING = Wording(
    "Which parts of its context does a prediction depend on?",
    "Each row changes the context in one way. A dot is the mean squared move of the last "
    "prediction, relative to the mean squared label, and its bar is a 95% interval. A nudge adds "
    "noise of a tenth of a label's size.",
    {"test": "test", "context": "context", "change": "move of the prediction"},
)


@predictor_probe(draw=_draw, findings=context_findings, wording=_WORDING)
@measurement
def context_use(
    subject: Predictor, *, task: Task | None = None, prompts: int = PROMPTS, seed: int = 0
) -> pd.DataFrame:
    """Find which parts of its context a prediction depends on.

    Returns a row for each `test` and way to change the `context`: reordered, cut short, or nudged
    by noise of a tenth of a label's size. `change` is the mean squared move of the last prediction,
    relative to the mean squared label, so 0 means that the model ignores it.
    """
    task = regression_task(subject, task)
    rng, count, tables = generator(Stream.RESAMPLE, seed), task.points - 1, []
    for test, each in widenings(task, FACTORS[:2]).items():
        drawn = each.prompts(prompts, seed)
        in_order, power = torch.arange(count).expand(prompts, -1), drawn.ys.square().mean()
        orders = {
            "shuffled": uniform((prompts, count), rng).argsort(1),
            "reversed": in_order.flip(1),
            "sorted": drawn.xs[:, :-1, 0].argsort(1),
        } | {f"only the last {n}": in_order[:, -n:] for n in (2, 3, 10) if n < count}
        variants = {name: _reordered(drawn, order) for name, order in orders.items()}
        noise = 0.1 * power.sqrt() * normal(drawn.ys.shape, rng)
        for name, start in (("first", 0), ("middle", count // 2 - 1), ("last", count - 3)):
            ys = drawn.ys.clone()
            ys[:, start : start + 3] += noise[:, :3]
            variants[f"{name} 3 labels nudged"] = Prompts(drawn.xs, ys, ys)
        last = torch.stack([guess(subject, one)[:, -1] for one in (drawn, *variants.values())], 1)
        # Both parts of the ratio vary with the prompts.
        squares = torch.cat([drawn.ys.square().mean(1), (last[:, 1:] - last[:, :1]).square()], 1)
        means = mean_of(squares).draws
        change = Estimate(means[:, 1:] / means[:, :1]).columns("change", within=POSITIVE)
        tables.append(pd.DataFrame({"test": test, "context": list(variants)} | change))
    return pd.concat(tables, ignore_index=True)
