"""Predictions for prompts in a user's CSV file."""

import re
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from mechicl.errors import NotApplicable, UserError
from mechicl.estimators import SymbolEstimator
from mechicl.estimators.classes import ClassEstimator
from mechicl.evaluation.causality import require_causal
from mechicl.evaluation.predictors import (
    PredictorLike,
    estimator,
    estimator_class,
    name_of,
    open_predictor,
    options_in,
    task_of,
    with_options,
)
from mechicl.evaluation.prompt_range import beyond_training
from mechicl.evaluation.prompt_rows import PromptRows, read_classes, read_prompts, read_sequences
from mechicl.evaluation.scoring import predictions
from mechicl.files import read_text
from mechicl.language import LanguageModel
from mechicl.model import Model
from mechicl.predictor import Predictor
from mechicl.tasks import CrossEntropy, Objective, Prompts, SquaredError, Table, Task
from mechicl.tasks.sequences.task import MAX_SYMBOLS
from mechicl.tasks.task import MAX_POINTS

# Up to this many symbols or classes, each has a column for its probability.
_LISTED_SYMBOLS = 32


def predict_file(
    predictor: PredictorLike,
    path: str | Path,
    decimal: str | None = None,
    device: torch.device | str = "cpu",
    *,
    x: str | Sequence[str] | None = None,
    y: str | Sequence[str] | None = None,
) -> pd.DataFrame:
    """Predict each row of a CSV file from the labelled rows above it.

    It returns the file's rows with a column `prediction`. `decimal` is the file's decimal mark, if
    that is in doubt.

    `x` and `y` name the columns of the inputs and the labels, in a file with names of its own.
    Where a language model's answer is not a number, the prediction is empty. A prediction of a
    symbol or a class is the likeliest one, and comes with probabilities.
    """
    opened, text = open_predictor(predictor, device), read_text(path)
    opened, rows, objective = _read_for(opened, text, path, decimal, _listed(x), _listed(y))
    table, task = rows.table, task_of(opened)
    outputs = _prediction_names(table.attrs.get("y", ["y"]), objective)
    if taken := table.columns.intersection(outputs).tolist():
        raise UserError(f"{path}: rename the column {taken[0]!r}, since the result has that name.")
    try:
        require_causal(name_of(opened), opened, _trial_prompts(rows, task))
        result = _predict_rows(opened, rows, objective)
    except UserError as error:
        start = f", from line {table.attrs['first_line']}" if table.attrs else ""
        raise UserError(f"{path}{start}: {error}") from None
    for finding in _findings(opened, rows, result):
        warnings.warn(f"{path}: {finding}", stacklevel=1)
    if isinstance(task, Table):
        _, result = task.in_own_units(rows.xs, result)
    table[outputs] = result.numpy()
    return table.astype({"prediction": int}) if isinstance(objective, CrossEntropy) else table


def _read_for(
    predictor: Any, text: str, path: str | Path, decimal: str | None, x: list[str], y: list[str]
) -> tuple[Predictor, PromptRows, Objective]:
    """The text as the predictor takes it. An estimator's name is set up to suit the text."""
    is_name = isinstance(predictor, str)
    kind = estimator_class(predictor) if is_name else type(predictor)
    if not issubclass(kind, SymbolEstimator | ClassEstimator):
        task = task_of(predictor)
        rows = read_prompts(text, path, task, decimal, x, y)
        if is_name:  # lines are affine, so a linear estimator fits an intercept
            predictor = estimator(predictor, Task.parse({"dim": rows.xs.shape[1]}))
        has_classes = task and isinstance(task.objective, CrossEntropy)
        return predictor, rows, task.objective if task and has_classes else SquaredError()

    is_sequence = issubclass(kind, SymbolEstimator)
    key = "symbols" if is_sequence else "labels"

    def read(count: int) -> PromptRows:
        if is_sequence:
            return read_sequences(text, path, count, x, y)
        return read_classes(text, path, count, decimal, x, y)

    if is_name and kind.follows_training:
        raise NotApplicable(
            f"{kind.kind} needs the task that a model trained on, which a file does not give. "
            f"In Python, pass {kind.__name__}(task=...) to predict_file."
        )
    if is_name and key not in options_in(predictor):
        rows = read(MAX_SYMBOLS)
        count = 1 + max(1, int(rows.ys.max()), int(rows.xs.max()) if is_sequence else 0)
        warnings.warn(
            f"{path}: the {key} are taken to run from 0 to {count - 1}. If there are more, say "
            f"how many, as in {kind.kind}:{key}={count + 1}.",
            stacklevel=1,
        )
        return with_options(predictor, {key: count}), rows, CrossEntropy(count)
    built = with_options(predictor, {}) if is_name else predictor
    count = built.alphabet if isinstance(built, SymbolEstimator) else dict(built)[key]
    return built, read(count), CrossEntropy(count)


def _trial_prompts(rows: PromptRows, task: Task | None) -> Task | Prompts:
    """What a user's predictor is tried on, to see that it does not look ahead."""
    if task and not rows.ys.is_floating_point():
        return task
    longest = torch.tensor(max(rows.prompts.values(), key=len))[None, :MAX_POINTS]
    return Prompts(rows.xs[longest], rows.ys[longest], rows.ys[longest])


def _findings(predictor: Predictor, rows: PromptRows, result: Tensor) -> Iterator[str]:
    if isinstance(predictor, Model):
        yield from beyond_training(predictor, rows)
        origin = predictor.origin
        if not predictor.task.objective.scores_all:
            yield (
                f"{predictor.name} was trained only on the answers of {predictor.task.name}, so "
                "its predictions at the other rows mean little."
            )
        elif origin and origin.only_last:
            yield (
                f"{predictor.name} was trained only to predict after "
                f"{origin.trained_points - 1} examples, so its other predictions mean "
                "little."
            )
    if missing := int(result[:, 0].isnan().sum()):
        yield (
            f"{missing} of the {len(result)} answers of {name_of(predictor)} are not numbers, "
            "so their predictions are empty."
        )


def _listed(names: str | Sequence[str] | None) -> list[str]:
    return [names] if isinstance(names, str) else list(names or ())


def _prediction_names(labels: list[str], objective: Objective) -> list[str]:
    """y2 gives prediction2. Several labels with names of their own are told apart by those."""
    if isinstance(objective, CrossEntropy):
        listed = range(objective.symbols if objective.symbols <= _LISTED_SYMBOLS else 0)
        return ["prediction", "probability", *(f"probability of {each}" for each in listed)]
    if all(re.fullmatch(r"y\d*", name) for name in labels):
        return [name.replace("y", "prediction") for name in labels]
    return ["prediction"] if len(labels) == 1 else [f"prediction of {name}" for name in labels]


def _as_columns(found: Tensor, objective: Objective) -> Tensor:
    """Predictions, in the columns of `_prediction_names`."""
    if not isinstance(objective, CrossEntropy):
        return found
    top, likeliest = found.max(-1, keepdim=True)
    listed = [found.exp()] if objective.symbols <= _LISTED_SYMBOLS else []
    return torch.cat([likeliest, top.exp(), *listed], dim=-1)


def _predict_rows(predictor: Predictor, rows: PromptRows, objective: Objective) -> Tensor:
    xs, ys = rows.xs, rows.ys
    # A prompt's labelled rows are one sequence, which its last row can end even without a label.
    # Any other query needs a pass of its own: the labelled rows above it, then itself.
    by_length: dict[tuple[int, bool], list[tuple[np.ndarray, ...]]] = defaultdict(list)
    for own in rows.prompts.values():
        in_sequence = rows.labelled[own]
        if (pairs := np.count_nonzero(in_sequence)) > MAX_POINTS:
            raise UserError(f"a prompt has {pairs} pairs, and the limit is {MAX_POINTS}.")
        in_sequence[-1] = True
        context, queries = own[in_sequence], own[~in_sequence]
        by_length[len(context), False].append((context,))
        for index, count in enumerate(np.searchsorted(context, queries)):
            by_length[count + 1, True].append((context[:count], queries[index : index + 1]))
    example = objective.trivial(ys[None, :1])
    result = torch.empty(len(ys), _as_columns(example, objective).shape[-1], dtype=torch.float64)
    for (length, is_query), sequences in by_length.items():
        size = max(1, min(2**18, 2**24 // example.numel()) // length)
        kept = slice(-1 if is_query else 0, None)
        for start in range(0, len(sequences), size):
            batch = torch.tensor(
                np.stack([np.concatenate(s) for s in sequences[start : start + size]])
            )
            asked = Prompts(xs[batch], ys[batch], ys[batch])
            if isinstance(predictor, LanguageModel):
                found = predictor.answers(asked.xs, asked.ys, only_last=is_query)
            else:
                found = predictions("The predictor", predictor, asked, objective)
            result[batch[:, kept]] = _as_columns(found[:, kept], objective).to(result)
    return result
