"""The prompt on the explorer's screen, to and from its editable table."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import pandas as pd
import torch
from torch import Tensor

from mechicl.errors import UserError
from mechicl.evaluation.prompt_table import parse_prompts, points_of
from mechicl.predictor import Inputs, Labels
from mechicl.tasks import Prompts, Regression

MAX_POINTS_SHOWN = 256


def as_table(prompt: Prompts) -> str:
    def names(letter: str, values: Tensor) -> list[str]:
        return (
            [letter]
            if values.shape[-1] == 1
            else [f"{letter}{i + 1}" for i in range(values.shape[-1])]
        )

    rows = torch.cat([prompt.xs[0], prompt.ys[0]], dim=1).numpy()
    table = pd.DataFrame(rows, columns=names("x", prompt.xs) + names("y", prompt.ys))
    return table.to_csv(index=False, lineterminator="\n")


@dataclass(frozen=True)
class Shown:
    """The prompt on screen. `truth` is its function, unless the points were edited."""

    xs: Inputs
    ys: Labels
    truth: Callable[[Inputs], Tensor] | None
    error_scale: float

    @classmethod
    def read(cls, table: str, task: Regression, drawn: Prompts) -> "Shown":
        xs, ys = (values[None].float() for values in points_of(parse_prompts(table, "The table")))
        if ys[:, :-1].isnan().any():
            raise UserError("Only the last row of the table may have an empty label.")
        if xs.shape[1] > MAX_POINTS_SHOWN:
            raise UserError(f"The explorer shows at most {MAX_POINTS_SHOWN} points.")
        unedited = xs.equal(drawn.xs) and ys.equal(drawn.ys)
        truth = partial(task.function.outputs, parameters=drawn.parameters) if unedited else None
        return cls(xs, ys, truth, task.error_scale)
