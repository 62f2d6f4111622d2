"""After which block is the answer there?"""

from collections.abc import Iterator

import pandas as pd
import plotly.graph_objects as go
import torch
from einops import rearrange
from jaxtyping import Float
from torch import Tensor

from mechicl.errors import NotApplicable
from mechicl.evaluation.estimates import Estimate, RunningMean
from mechicl.evaluation.intervals import POSITIVE
from mechicl.hooks import PROMPTS, batches, hooked, measurement, record
from mechicl.model import Model, Transformer
from mechicl.probes.behaviour.accuracies import late_rows
from mechicl.probes.registry import register
from mechicl.probes.representation.streams import depths, require_stream, stacked_streams
from mechicl.probes.wording import Wording, listed
from mechicl.report import curves
from mechicl.table_text import cell_text as number
from mechicl.tasks import Task
from mechicl.tasks.layouts import Tokens
from mechicl.tasks.prompts import Points


@measurement
def layer_predictions(
    model: Model, xs: Points, ys: Points
) -> Float[Tensor, "depth batch point y_dim"]:
    """Apply the model's own read-out after 0, 1, ... blocks. The last is its prediction."""
    require_stream(model)
    tokens = model.to_tokens(xs, ys)
    read = (
        _by_read_out(model, tokens)
        if isinstance(model, Transformer)
        else _by_skipping(model, tokens)
    )
    return model.task.objective.finish(torch.stack(read))


def _by_read_out(model: Transformer, tokens: Tokens) -> list[Tensor]:
    *earlier, _ = depths(model).values()
    output, cache = record(model, tokens, earlier)
    # Hooks on the read-out see every token, as they do in a pass.
    read = [model(cache[n], start_at_layer=model.cfg.n_layers, tokens=tokens) for n in earlier]
    return [each[:, model.layout.queries] for each in (*read, output)]


def _by_skipping(model: Model, tokens: Tokens) -> list[Tensor]:
    """Where the read-out is not known, each stream in turn takes the place of the last."""
    names = list(depths(model).values())
    read = []
    for stream in stacked_streams(model, record(model, tokens, names)[1]):
        with hooked(model, {names[-1]: lambda _, stream=stream: stream}):
            read.append(model.outputs(tokens))
    return read


def _draw(table: pd.DataFrame) -> list[go.Figure]:
    return curves(table, "k", "error", "blocks", log_y=True)


def _findings(table: pd.DataFrame) -> Iterator[str]:
    late = late_rows(table).groupby("blocks")[["error", "low", "high"]].mean()
    errors = listed((f"{number(error)} after {n}" for n, error in late["error"].items()), len(late))
    yield f"By the number of blocks passed, the read-out's error late in the prompt is {errors}."
    if late["high"].iloc[-1] < late["low"].iloc[0]:
        yield f"It falls most in layer {late['error'].diff().idxmin() - 1}, counting from 0."
    else:
        yield "These prompts do not show that the blocks lower it."


_WORDING = Wording(
    "After which block is the answer there?",
    "Each line is the error of the model's own read-out, applied to the residual stream after so "
    "many blocks (the logit lens). Bands are 95% intervals. A high error does not show that the "
    "answer is absent: an early block may hold it in a form that the read-out cannot use.",
    {"blocks": "blocks passed", "k": "examples in context", "error": "error"},
)


@register(draw=_draw, needs=[require_stream], wording=_WORDING, findings=_findings)
def layer_readout(
    model: Model, *, prompts: int = PROMPTS, seed: int = 0, task: Task | None = None
) -> pd.DataFrame:
    """Find after which block the answer is in the stream (the logit lens).

    Returns the `error` of the model's own read-out for each number of `blocks` and of examples `k`.
    A high error does not show that the answer is absent, only that this read-out cannot use it.
    """
    task, errors, counts = task or model.task, RunningMean(), RunningMean()
    for drawn, _ in batches(model, prompts, seed, task):
        losses = task.objective.loss(layer_predictions(model, drawn.xs, drawn.ys).cpu(), drawn.ys)
        scored = task.objective.scored(drawn.xs)
        errors.add(rearrange(losses * scored, "depth batch point -> batch depth point"))
        counts.add(scored)
    shares = counts.result().draws
    # An interval needs each length to be scored in two prompts at least.
    lengths = (shares > 0).all(0).nonzero()[:, 0]
    if not len(lengths):
        raise NotApplicable("No length of context is scored in two of the prompts. Use more.")
    means = errors.result().draws[..., lengths] / shares[:, None, lengths] / task.error_scale
    axes = pd.MultiIndex.from_product([depths(model), lengths.tolist()], names=["blocks", "k"])
    return axes.to_frame(index=False).assign(**Estimate(means).columns("error", within=POSITIVE))
