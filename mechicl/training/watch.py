"""The accuracy and the KL in the log of a task with cross-entropy.

The loss of a batch is mostly the labels' own randomness, which hides the stages of learning. These
two are measured on the same few prompts at every row, so they move only when the model does.
"""

import torch

from mechicl.hardware import full_precision
from mechicl.model import Model
from mechicl.seeding import Stream, generator
from mechicl.tasks import CrossEntropy, Prompts, Task, Test, divergence

# About as many points as a step has, so that a row of the log costs less than a step.
_POINTS, _FEWEST_PROMPTS, _MOST_PROMPTS = 4096, 8, 256


def watched_prompts(task: Task) -> Prompts:
    """The prompts on which the log measures. Neither training nor any test uses them."""
    count = min(max(_POINTS // task.points, _FEWEST_PROMPTS), _MOST_PROMPTS)
    return task.sample(count, generator(Stream.REFERENCE, "log"))


@torch.no_grad()
@full_precision()
def watched_measures(model: Model, task: Task, only_last: bool = False) -> dict[str, float]:
    """The objective's metrics and the KL to the truth, over the points that a summary counts."""
    objective = task.objective
    if not isinstance(objective, CrossEntropy):
        return {}
    prompts = watched_prompts(task)
    tokens = model.to_tokens(prompts.xs, prompts.ys)
    outputs = torch.cat([model.scored_outputs(tokens[rows]) for rows in model.batches(tokens)])
    predicted = objective.finish(outputs.float()).cpu()
    measures = objective.metrics(predicted, objective.at_answers(prompts.targets, prompts.xs))
    if (truth := task.truth(prompts)) is not None:
        measures["kl"] = divergence(objective.at_answers(truth, prompts.xs), predicted)
    first = Test("", task, only_last=only_last).first
    return {name: float(values[:, first:].mean()) for name, values in measures.items()}
