"""Predictions for prompts in a user's CSV file."""

import warnings
from collections import defaultdict
from pathlib import Path

import numpy as np
import pandas as pd
import torch

from mechicl.errors import UserError
from mechicl.evaluation.predictors import PredictorLike, estimator, open_predictor
from mechicl.evaluation.prompt_table import parse_prompts, points_of
from mechicl.evaluation.scoring import predictions
from mechicl.files import read_text
from mechicl.predictor import Predictor
from mechicl.tasks import Prompts, Task
from mechicl.tasks.task import MAX_POINTS


def predict_file(
    predictor: PredictorLike,
    path: str | Path,
    decimal: str | None = None,
    device: torch.device | str = "cpu",
) -> pd.DataFrame:
    """The file's rows with a `prediction`, each made from the labelled rows above it."""
    if decimal not in (None, ".", ","):
        raise UserError(f"The decimal mark is . or , and not {decimal!r}.")
    table = parse_prompts(read_text(path), path, decimal)
    xs, ys = points_of(table)
    opened = open_predictor(predictor, device)
    if isinstance(opened, str):
        opened = estimator(opened, Task.parse({"dim": xs.shape[1]}))  # affine: fit an intercept
    prompts = (
        table.groupby("prompt", sort=False).indices
        if "prompt" in table
        else {"": np.arange(len(table))}
    )
    try:
        result = _predict_rows(opened, xs, ys, list(prompts.values()))
    except UserError as error:
        raise UserError(f"{path}, from line {table.attrs['first_line']}: {error}") from None
    origin = getattr(opened, "origin", None)
    if (
        origin
        and max(int(ys[rows[:-1], 0].isfinite().sum()) for rows in prompts.values())
        >= origin.trained_points
    ):
        warnings.warn(
            f"{path} has a prompt longer than the {origin.trained_points} "
            "points that the model trained on.",
            stacklevel=1,
        )
    for name, column in zip(table.filter(regex="^y"), result.T, strict=True):
        table[name.replace("y", "prediction")] = column.numpy()
    return table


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
            result[batch[:, kept]] = predictions("The predictor", predictor, asked)[:, kept]
    return result
