"""Where a user's prompts go beyond what a model was trained on, or repeat it."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
from jaxtyping import Float

from mechicl.errors import UserError
from mechicl.evaluation.prompt_rows import PromptRows
from mechicl.model import Model
from mechicl.model.sites import LABEL_SCALE
from mechicl.seeding import Stream
from mechicl.tasks import Table

# The training range is that of so many prompts, or of fewer if they would hold so many numbers.
_PROMPTS, _NUMBERS = 1024, 2**21
# A value is far outside if it passes an end of the range by this share of the range's width.
_MARGIN = 1 / 8
# A large file from the training distribution itself has a few such values.
_STRAY_SHARE = 1e-3
# Values that all stay under this share of the training spread are lost in the model's own error.
_TINY = 1e-2


def beyond_training(model: Model, rows: PromptRows) -> Iterator[str]:
    """A sentence for each finding."""
    origin = model.origin
    if not origin:
        return
    table, task = rows.table, model.task
    longest = max(rows.labelled[each[:-1]].sum() for each in rows.prompts.values())
    if longest >= origin.trained_points:
        yield (
            f"a prompt is longer than the {origin.trained_points} points "
            f"that {model.name} trained on."
        )
    if not rows.xs.is_floating_point():
        return
    if isinstance(task, Table) and (known := _among_training_rows(task, rows)):
        yield (
            f"{model.name} trained on rows with the same inputs as {known:,} of those asked about. "
            "It may answer these from memory, so they are no test of it."
        )
    inputs, labels = table.attrs["x"], table.attrs["y"]
    if table[inputs[origin.trained_dim :]].any(axis=None):
        yield f"{model.name} trained on only {origin.trained_dim} of the {task.dim} inputs."
    try:
        drawn = task.prompts(
            min(_PROMPTS, 1 + _NUMBERS // (task.points * task.dim)), 0, Stream.REFERENCE
        )
    except UserError:  # a run predicts without the user's class, which alone knows the range
        return
    xs, ys = drawn.xs, drawn.ys
    if isinstance(task, Table):
        xs, ys = task.in_own_units(xs, ys)
    trained = [(inputs, xs)]
    if ys.is_floating_point() and not model.sites(LABEL_SCALE):
        trained.append((labels, ys))
    for names, seen in trained:
        finding = _outside(table[names], seen.flatten(0, 1).numpy())
        if finding:
            yield f"{finding} Rescale the values before you trust {model.name} on them."


def _among_training_rows(task: Table, rows: PromptRows) -> int:
    """How many of the rows asked about have the inputs of a training row.

    Those are the queries, or all the rows of a file that has none.
    """
    asked = rows.xs if rows.labelled.all() else rows.xs[~rows.labelled]
    trained = set(map(tuple, task.rows().training[:, :-1].tolist()))
    return sum(tuple(inputs) in trained for inputs in asked.float().tolist())


def _outside(given: pd.DataFrame, seen: Float[np.ndarray, "value column"]) -> str | None:
    for name, low, high in zip(given, seen.min(axis=0), seen.max(axis=0), strict=True):
        values, margin = given[name].dropna(), _MARGIN * (high - low)
        if (~values.between(low - margin, high + margin)).mean() > _STRAY_SHARE:
            return (
                f"{name} runs from {values.min():g} to {values.max():g}, far outside the range "
                f"of training, which is about {low:.3g} to {high:.3g}."
            )
    largest, spread = given.abs().max(axis=None), seen.std()
    if 0 < largest < _TINY * spread:
        return (
            f"no value of {', '.join(given)} is larger than {largest:g}, far under the "
            f"standard deviation in training, which is about {spread:.3g}."
        )
    return None
