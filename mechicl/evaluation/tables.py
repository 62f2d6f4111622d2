"""One test's rows in the result tables."""

from collections import defaultdict
from collections.abc import Mapping
from math import ceil

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from mechicl.evaluation.estimates import GROUPS, Estimate, RunningMean
from mechicl.evaluation.intervals import POSITIVE, SHARE, median_interval
from mechicl.evaluation.language import NON_NUMBERS
from mechicl.evaluation.predictors import about
from mechicl.evaluation.scoring import ERROR, measures_by_prompt, predictions
from mechicl.language import LanguageModel
from mechicl.predictor import Predictor
from mechicl.tasks import Prompts, Task, Test

# An error under this share of the trivial predictor's is rounding, whose tail does not matter.
ROUNDING = 1e-9
# The error rate is empty unless least squares removes this share of the zero predictor's error.
_LEAST_GAIN = 0.1
# Medians need each prompt's errors, so they use only as many prompts as have this many points.
_MEDIAN_POINTS = 2**22


def tables_of(
    test: Test,
    predictors: Mapping[str, Predictor],
    least_squares: Predictor | None,
    count: int,
    seed: int,
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The rows by context length, and the summary. `least_squares` sets the error rate."""
    objective, points, own = test.task.objective, test.task.points, slice(len(predictors))

    # For each predictor, its answers that were not numbers at each length, and its prompts.
    non_numbers, answered = np.zeros((len(predictors), points)), np.zeros(len(predictors))

    def guess(index: int, name: str, predictor: Predictor, prompts: Prompts) -> Tensor:
        answered[index] += len(prompts.xs)
        if not isinstance(predictor, LanguageModel):
            return predictions(name, predictor, prompts, objective)
        answers = predictor.answers(prompts.xs, prompts.ys, prompts.queries).cpu()
        non_numbers[index] += answers[..., 0].isnan().sum(0).numpy()
        return answers.nan_to_num(0.0)

    def panel(prompts: Prompts) -> Tensor:
        guesses = [guess(index, *item, prompts) for index, item in enumerate(predictors.items())]
        guesses.append(objective.trivial(prompts.targets).double())
        if least_squares:
            guesses.append(predictions("least-squares", least_squares, prompts))
        return torch.stack(guesses)

    means: dict[str, RunningMean] = defaultdict(RunningMean)
    kept = []
    for measures in measures_by_prompt(panel, test, count, seed):
        for key, values in measures.items():
            # The summary rides along as one more context length.
            values = torch.cat([values, values[..., test.first :].mean(-1, keepdim=True)], dim=-1)
            if key == ERROR and means[key].count < max(GROUPS, _MEDIAN_POINTS // points):
                kept.append(values[:, own])
            means[key].add(values)
    columns = _error_columns(means.pop(ERROR).result(), torch.cat(kept))
    for key, mean in means.items():
        columns |= mean.result()[own].columns(key, f"{key}_", SHARE)
    if any(isinstance(each, LanguageModel) for each in predictors.values()):
        shares = non_numbers / answered[:, None]
        columns[NON_NUMBERS] = np.column_stack([shares, shares[:, test.first :].mean(1)])

    by_length, summary = [], []
    for index, (name, predictor) in enumerate(predictors.items()):
        names = test.columns | {"test": test.name, "predictor": name}
        row = {key: np.reshape(each, (-1, points + 1))[index] for key, each in columns.items()}
        row["untrained"] = _untrained(predictor, test.task)
        by_length.append(names | {"k": np.arange(points)} | {k: v[:-1] for k, v in row.items()})
        window = {"k_from": test.first, "k_to": points - 1}
        summary.append(names | window | {key: values[-1] for key, values in row.items()})
    return pd.concat(map(pd.DataFrame, by_length)), pd.DataFrame(summary)


def _error_columns(
    errors: Estimate, by_prompt: Float[Tensor, "prompt predictor length"]
) -> dict[str, np.ndarray]:
    """After the predictors' own, `errors` has the trivial predictor's, and maybe least squares'."""
    count = by_prompt.shape[1]
    own, trivial, fitted = errors.draws.tensor_split([count, count + 1], dim=1)
    relative = (own[0] / trivial[0]).flatten().numpy()

    def divided(name: str, prefix: str, divisor: Tensor | float) -> dict[str, np.ndarray]:
        columns = Estimate(own / divisor).columns(name, prefix, POSITIVE)
        ceiling = (ROUNDING * trivial / divisor)[0].expand_as(own[0]).flatten().numpy()
        high = columns[f"{prefix}high"]
        return columns | {
            f"{prefix}high": np.where(relative < ROUNDING, high.clip(0, ceiling), high)
        }

    medians = (each.numpy() for each in median_interval(by_prompt.flatten(1), POSITIVE))
    worst = by_prompt.topk(ceil(len(by_prompt) / 100), dim=0).values
    columns = divided(ERROR, "", 1.0)
    columns |= dict(zip(("median", "median_low", "median_high"), medians, strict=True))
    columns["worst_share"] = (worst.sum(0) / by_prompt.sum(0)).numpy()
    columns["relative"] = relative
    if fitted.numel():
        gain = trivial - fitted
        gain = gain.where(gain[0] > _LEAST_GAIN * trivial[0], torch.nan)
        columns |= divided("error_rate", "rate_", gain)
    return columns


def _untrained(predictor: Predictor, task: Task) -> np.ndarray:
    """At each context length, and then for the summary."""
    origin = about(predictor).origin
    lengths = [*range(1, task.points + 1), task.points]
    return np.array([bool(origin and origin.untrained(task, points)) for points in lengths])
