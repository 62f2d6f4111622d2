"""What is the largest label that the model will predict?"""

from collections.abc import Iterator

import numpy as np
import pandas as pd
import torch

from mechicl.hooks import measurement
from mechicl.model import Model, Transformer
from mechicl.predictor import Predictor
from mechicl.probes.behaviour.bank import largest_labels, run_of
from mechicl.probes.behaviour.on_text import predictor_probe
from mechicl.probes.behaviour.responses import (
    ACCURATE,
    PROMPTS,
    SIDES,
    VERDICT_WORDS,
    responses_for,
    signed,
)
from mechicl.probes.representation.streams import DirectEffect
from mechicl.probes.wording import Wording, with_interval
from mechicl.table_text import cell_text as number
from mechicl.tasks import Task

# An interval for B is wide past this share of B.
_WIDE = 0.25


@measurement
def boundary_values(model: Model) -> list[float]:
    """B and -B, where they exist, from a few prompts and with no interval."""
    responses = responses_for(model, None, 16, 0)
    bounds = [SIDES[response.side] * response.limits()[0] for response in responses]
    return [float(bound) for bound in bounds if not bound.isnan()]


def _largest_labels(model: Model) -> list[float]:
    """On each side, among the last 100,000 training sequences."""
    if not (model.origin and model.origin.step):
        return [torch.nan] * 2
    return largest_labels(run_of(model, None))


@measurement
def layer_norm_bounds(model: Transformer) -> list[float]:
    """Give the sizes that the final LayerNorm lets no positive, and no negative, prediction pass.

    Both are infinite without that LayerNorm, with normalised labels, or with hooks on the read-out.
    """
    if not model.architecture.has_final_norm or model.architecture.normalise_labels:
        return [torch.inf] * 2
    if any(map(model.is_hooked_at, ("ln_final", "unembed"))):  # a hook can give any output
        return [torch.inf] * 2
    read_out = DirectEffect(model, model.embed.W_E.new_zeros(1, 1, model.task.dim), [])
    reach, centre = model.cfg.d_model**0.5 * float(read_out.weight.norm()), float(read_out.bias)
    return [reach + centre, reach - centre]


def _side_findings(row: pd.Series) -> Iterator[str]:
    side = row["side"]
    yield (
        f"On the {side} side, predictions level off at {signed(side, row['B'])}. That size is "
        f"the boundary value, B = {with_interval(row, 'B', 'B_')}."
    )
    if row["B_high"] - row["B_low"] > _WIDE * row["B"]:
        yield "That interval is wide, so use more prompts before you quote B or α."
    if np.isfinite(row["alpha"]):
        end = signed(side, row["B"] + row["alpha"])
        yield (
            f"They stay there up to true labels of {end}, so the plateau's length is "
            f"α = {number(row['alpha'])}."
        )
    else:
        yield "They stay there up to the largest label tried, so the plateau α has no end."
    if np.isfinite(row.get("largest_trained", np.nan)):
        yield f"The last labels of training reached {signed(side, row['largest_trained'])}."
    if np.isfinite(row.get("layer_norm_bound", np.nan)):
        yield f"The final LayerNorm allows nothing beyond {signed(side, row['layer_norm_bound'])}."


def boundary_findings(table: pd.DataFrame) -> Iterator[str]:
    if table.attrs.get("is_never_accurate"):
        yield f"The model misses labels of every size, typically by over {ACCURATE:.0%}."
    for _, row in table.iterrows():
        if np.isnan(row["B"]):
            yield f"On the {row['side']} side, {VERDICT_WORDS[row['verdict']]}."
        else:
            yield " ".join(_side_findings(row))


_WORDING = Wording(
    "What is the largest label that the model will predict?",
    "Prompts are scaled up until the query's label is far larger than any of training. B is the "
    "size at which the median prediction levels off, and α is how much further the label can grow "
    "before the prediction leaves that level. All numbers in this table are sizes, without their "
    "sign. An empty cell has no value to measure.",
    {
        "side": "side",
        "verdict": "verdict",
        "B": "B",
        "alpha": "α",
        "largest_trained": "largest label of training",
        "layer_norm_bound": "the most that LayerNorm allows",
    },
)


@predictor_probe(
    draw=None,
    findings=boundary_findings,
    companions=["response-curve", "saturation"],
    wording=_WORDING,
    labels=("side",),
)
@measurement
def boundary(
    subject: Predictor, *, task: Task | None = None, prompts: int = PROMPTS, seed: int = 0
) -> pd.DataFrame:
    """Find the largest label that the model will predict (Naim et al.'s boundary value).

    Returns a row for each `side`. Predictions level off at the size `B`, and stay there while the
    label grows by `alpha` more. Both are NaN unless the `verdict` is "boundary". Beside them stand
    the largest label of training, and the most that the final LayerNorm allows.
    """
    responses = responses_for(subject, task, prompts, seed)
    table = pd.DataFrame([response.row(seed) for response in responses])
    regimes = pd.concat(response.table()["regime"] for response in responses)
    table.attrs["is_never_accurate"] = "accurate" not in set(regimes)
    if isinstance(subject, Model):
        table["largest_trained"] = _largest_labels(subject)
    if isinstance(subject, Transformer):
        table["layer_norm_bound"] = layer_norm_bounds(subject)
    return table
