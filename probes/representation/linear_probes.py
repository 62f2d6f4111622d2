"""What can be read linearly from the stream, and from which block on?"""

from collections.abc import Iterator

import numpy as np
import pandas as pd
import plotly.graph_objects as go
import torch
from einops import rearrange
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import one_hot

from mechicl.errors import NotApplicable
from mechicl.evaluation.estimates import Estimate, RunningMean
from mechicl.hooks import PROMPTS, batches
from mechicl.model import Model
from mechicl.probes.answers import at_point, last_answer
from mechicl.probes.registry import register
from mechicl.probes.representation.streams import LinearFit, depths, require_stream, streams
from mechicl.probes.wording import Wording, too_few, with_interval
from mechicl.report.figures import curves
from mechicl.seeding import Stream, generator
from mechicl.table_text import cell_text as number
from mechicl.tasks import GaussianMixture, Mixture, Prompts, Regression, Task
from mechicl.tasks.layouts import Tokens

# Larger parameters, such as a network's weights, are not determined by a prompt.
_LARGEST_LATENT = 64
_FIT_PROMPTS_PER_COORDINATE = 32


def _latents(task: Task, prompts: Prompts) -> dict[str, Float[Tensor, "batch n"]]:
    function = task.base_function if isinstance(task, Regression) else None
    parameters, latents = prompts.parameters, {}
    label = at_point(prompts.ys, last_answer(task.objective, prompts.xs))
    if label.is_floating_point():
        latents["label"] = label
    elif task.y_dim <= _LARGEST_LATENT:
        latents["label"] = one_hot(label, task.y_dim).float()
    if isinstance(function, Mixture):
        return latents | {"class": one_hot(parameters["class"], len(function.of)).float()}
    if isinstance(function, GaussianMixture):
        latents["component"] = one_hot(parameters["component"], len(function.input_means)).float()
    return latents | {
        name: values.reshape(len(values), -1)
        for name, values in parameters.items()
        if values.is_floating_point() and values[0].numel() <= _LARGEST_LATENT
    }


def _draw(table: pd.DataFrame) -> list[go.Figure]:
    control = table.assign(r2=table["shuffled"], low=np.nan, fitted_to="shuffled targets")
    both = pd.concat([table.assign(fitted_to="true targets"), control]).rename(columns={"r2": "R²"})
    figures = curves(both, "blocks", "R²", "fitted_to", "target")
    return [figure.update_xaxes(dtick=1) for figure in figures]


def _findings(table: pd.DataFrame) -> Iterator[str]:
    for target, rows in table.dropna(subset="r2").groupby("target", sort=False):
        best = rows.loc[rows["r2"].idxmax()]
        score = f"an R² of {with_interval(best, 'r2')}"
        if best["low"] > max(0, best["shuffled"]):
            yield (
                f"“{target}” is read best after {best['blocks']} of the blocks, with {score}. The "
                f"control has {number(best['shuffled'])}."
            )
        elif best["low"] == -np.inf and best["r2"] > max(0, best["shuffled"]):
            yield too_few(f"“{target}” can be read, with an R² of {number(best['r2'])} at best")
        else:
            yield f"These prompts do not show that “{target}” can be read. At best it has {score}."


_WORDING = Wording(
    "What can be read linearly from the residual stream?",
    "Each panel is a target: the last label, or a parameter of the prompt's function. A linear map "
    "is fitted to read it from the stream at the last query. R² is the share of its variance that "
    "the map explains on other prompts: 1 is all, and 0 or less is none. The control is fitted to "
    "targets that were shuffled between prompts. What can be read need not be used by the model.",
    {"target": "target", "blocks": "blocks passed", "r2": "R²", "shuffled": "R² of the control"},
)


@register(draw=_draw, needs=[require_stream], wording=_WORDING, findings=_findings)
def linear_probes(
    model: Model, *, prompts: int = PROMPTS, seed: int = 0, task: Task | None = None
) -> pd.DataFrame:
    """Find what can be read linearly from the stream at the last query.

    Returns a row for each `target`, which is the label or a parameter of the task, and number of
    `blocks`. `r2` is the share of its variance that a fitted map explains on new prompts. Read it
    against `shuffled`, a map fitted to targets in the wrong order. What can be read need not be
    used by the model.
    """
    task, fit, rng = task or model.task, LinearFit(), generator(Stream.RESAMPLE, seed)
    example, one_prompt = next(batches(model, 1, seed, task, Stream.REFERENCE))
    if not _latents(task, example):
        raise NotApplicable(
            f"The task has nothing that a linear map could read: its {task.y_dim:,} labels are "
            f"more than {_LARGEST_LATENT}, and it has no small parameters."
        )

    def at_last_answer(drawn: Prompts, tokens: Tokens) -> Float[Tensor, "depth batch d_model"]:
        points = last_answer(task.objective, drawn.xs)
        return torch.stack([at_point(each, points) for each in streams(model, tokens)[0]])

    width = streams(model, one_prompt)[0].shape[-1]
    for block in task.blocks(_FIT_PROMPTS_PER_COORDINATE * width, seed, Stream.REFERENCE):
        tokens = model.to_tokens(block.xs, block.ys)
        last = [at_last_answer(block[rows], tokens[rows]) for rows in model.batches(tokens)]
        targets = torch.cat(list(_latents(task, block).values()), dim=1)
        shuffled = targets[torch.randperm(len(targets), generator=rng)]
        fit.add(torch.cat(last, dim=1), torch.cat([targets, shuffled], dim=1))
    misses, moments = RunningMean(), RunningMean()
    for drawn, tokens in batches(model, prompts, seed, task):
        latents = _latents(task, drawn)
        targets = torch.cat(list(latents.values()), dim=1)
        both = fit(at_last_answer(drawn, tokens))
        predicted = rearrange(both, "depth batch (fit n) -> batch depth fit n", fit=2)
        misses.add((predicted - rearrange(targets, "batch n -> batch 1 1 n")).square())
        moments.add(torch.stack([targets, targets**2], dim=-1))
    mean, square = moments.result().draws.unbind(-1)
    widths = [values.shape[1] for values in latents.values()]
    parts = zip(
        latents,
        misses.result().draws.split(widths, -1),
        (square - mean**2).split(widths, -1),
        strict=True,
    )
    tables = []
    for name, missed, variance in parts:
        r2 = Estimate(1 - missed.sum(-1) / variance.sum(-1)[:, None, None])
        columns = {"target": name, "blocks": list(depths(model))} | r2[:, 0].columns("r2")
        tables.append(pd.DataFrame(columns | {"shuffled": r2.draws[0, :, 1].numpy()}))
    table = pd.concat(tables, ignore_index=True)
    return table.assign(high=table["high"].clip(upper=1))  # no R² is higher
