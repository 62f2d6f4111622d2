"""Predictions for prompts in a user's CSV file."""

import re
import warnings
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd
import torch

from mechicl.errors import NotApplicable, UserError
from mechicl.evaluation.causality import require_causal
from mechicl.evaluation.predictors import PredictorLike, about, estimator, name_of, open_predictor
from mechicl.evaluation.prompt_range import beyond_training
from mechicl.evaluation.prompt_table import parse_prompts, points_of
from mechicl.evaluation.scoring import predictions
from mechicl.files import read_text
from mechicl.language import LanguageModel
from mechicl.model import Model
from mechicl.predictor import Predictor
from mechicl.tasks import Prompts, Symbols, Table, Task
from mechicl.tasks.task import MAX_POINTS


def predict_file(
    predictor: PredictorLike,
    path: str | Path,
    decimal: str | None = None,
    device: torch.device | str = "cpu",
    *,
    x: str | Sequence[str] | None = None,
    y: str | Sequence[str] | None = None,
) -> pd.DataFrame:
    """The file's rows with a `prediction`, each made from the labelled rows above it.

    `x` and `y` name the columns of the inputs and the labels, in a file with names of its own.
    Where a language model's answer is not a number, the prediction is empty.
    """
    opened = open_predictor(predictor, device)
    task = about(opened).task
    if task and isinstance(task.layout, Symbols):
        raise NotApplicable(f"{name_of(opened)} predicts symbols, and prompt files hold numbers.")
    if isinstance(task, Table):
        x, y = x or task.inputs, y or task.target
    table = parse_prompts(read_text(path), path, decimal, _listed(x), _listed(y))
    outputs = _prediction_names(table.attrs["y"])
    if taken := table.columns.intersection(outputs).tolist():
        raise UserError(f"{path}: rename the column {taken[0]!r}, since the result has that name.")
    xs, ys = points_of(table)
    if isinstance(task, Table):
        xs, ys = task.standardised(xs, ys)
    if isinstance(opened, str):
        opened = estimator(opened, Task.parse({"dim": xs.shape[1]}))  # affine: fit an intercept
    prompts = [np.arange(len(table))]
    if "prompt" in table:
        prompts = list(table.groupby("prompt", sort=False).indices.values())
    longest = torch.tensor(max(prompts, key=len))[None, :MAX_POINTS]
    labels = ys[longest].nan_to_num(0.0)
    try:
        require_causal(name_of(opened), opened, Prompts(xs[longest], labels, labels))
        result = _predict_rows(opened, xs, ys, prompts)
    except UserError as error:
        raise UserError(f"{path}, from line {table.attrs['first_line']}: {error}") from None
    if isinstance(opened, Model):
        for finding in beyond_training(opened, table, prompts):
            warnings.warn(f"{path}: {finding}", stacklevel=1)
    if missing := int(result[:, 0].isnan().sum()):
        warnings.warn(
            f"{path}: {missing} of the {len(result)} answers of {name_of(opened)} are not numbers, "
            "so their predictions are empty.",
            stacklevel=1,
        )
    if isinstance(task, Table):
        _, result = task.in_own_units(xs, result)
    table[outputs] = result.numpy()
    return table


def _listed(names: str | Sequence[str] | None) -> list[str]:
    return [names] if isinstance(names, str) else list(names or ())


def _prediction_names(labels: list[str]) -> list[str]:
    """y2 gives prediction2. Several labels with names of their own are told apart by those."""
    if all(re.fullmatch(r"y\d*", name) for name in labels):
        return [name.replace("y", "prediction") for name in labels]
    return ["prediction"] if len(labels) == 1 else [f"prediction of {name}" for name in labels]


def _predict_rows(
    predictor: Predictor, xs: torch.Tensor, ys: torch.Tensor, prompts: list[np.ndarray]
) -> torch.Tensor:
    labelled = ~ys[:, 0].isnan().numpy()
    # A prompt's labelled rows are one sequence. A query is the labelled rows above it, then itself.
    by_length: dict[tuple[int, bool], list[tuple[np.ndarray, np.ndarray]]] = defaultdict(list)
    for rows in prompts:
        context, queries = rows[labelled[rows]], rows[~labelled[rows]]
        if len(context) > MAX_POINTS:
            raise UserError(f"a prompt has {len(context)} pairs, and the limit is {MAX_POINTS}.")
        if len(context):
            by_length[len(context), False].append((context, queries[:0]))
        for index, count in enumerate(np.searchsorted(context, queries)):
            by_length[count + 1, True].append((context[:count], queries[index : index + 1]))
    result, ys = torch.empty_like(ys), ys.nan_to_num(0.0)
    for (length, is_query), sequences in by_length.items():
        size, kept = max(1, 2**18 // length), slice(-1 if is_query else 0, None)
        for start in range(0, len(sequences), size):
            batch = torch.tensor(
                np.stack([np.concatenate(s) for s in sequences[start : start + size]])
            )
            asked = Prompts(xs[batch], ys[batch], ys[batch])
            if isinstance(predictor, LanguageModel):
                found = predictor.answers(asked.xs, asked.ys, only_last=is_query)
            else:
                found = predictions("The predictor", predictor, asked)
            result[batch[:, kept]] = found[:, kept]
    return result
