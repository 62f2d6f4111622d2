"""Do the blocks act like the steps of a solver?"""

from collections.abc import Iterator

import pandas as pd
import plotly.graph_objects as go
import torch
from torch import Tensor

from mechicl.errors import NotApplicable
from mechicl.estimators import Newton, SteepestDescent
from mechicl.evaluation.estimates import RunningMean
from mechicl.hooks import batches, measurement
from mechicl.model import Transformer
from mechicl.probes.behaviour.comparison import (
    FAR,
    PROMPTS,
    guess,
    ranking,
    relative_gap,
    scalar_task,
)
from mechicl.probes.representation.streams import LinearFit, streams
from mechicl.report.figures import curves
from mechicl.seeding import Stream
from mechicl.tasks import FeatureLinear

_SOLVERS = {
    "gradient descent": (SteepestDescent, [2**n for n in range(8)]),
    "Newton": (Newton, list(range(21))),
}


@measurement
def algorithm_steps(model: Transformer, *, prompts: int = PROMPTS, seed: int = 0) -> pd.DataFrame:
    """The steps of gradient descent, and of Newton's method, that each layer's read-out matches.

    As in Fu et al., the read-out is a linear map fitted to the labels, here on other prompts.
    """
    task, fit = scalar_task(model, None), LinearFit()
    function = task.base_function
    if not isinstance(function, FeatureLinear):
        raise NotApplicable(f"These solvers cannot fit {function.kind}, which has no feature map.")

    def features(tokens: Tensor) -> Tensor:
        residuals, scale = streams(model, tokens)
        normed = torch.nn.functional.layer_norm(residuals, residuals.shape[-1:])
        return (normed * scale)[:, :, 1:].flatten(1, 2)

    for drawn, tokens in batches(model, 512, seed, stream=Stream.REFERENCE):
        fit.add(features(tokens), drawn.ys[:, 1:].flatten(0, 1))
    solvers = [
        (name, n, kind(features=function, steps=n))
        for name, (kind, ns) in _SOLVERS.items()
        for n in ns
    ]
    gaps = RunningMean()
    for drawn, tokens in batches(model, prompts, seed):
        read = fit(features(tokens)).reshape(-1, 1, len(tokens), task.points - 1)
        solved = torch.stack([guess(solver, drawn)[:, 1:] for _, _, solver in solvers])
        gaps.add(relative_gap(read, solved).permute(2, 0, 1))
    result, rows = gaps.result(), []
    for blocks, name in ((b, name) for b in range(1, model.cfg.n_layers + 1) for name in _SOLVERS):
        own = [index for index, solver in enumerate(solvers) if solver[0] == name]
        table = ranking([str(solvers[index][1]) for index in own], result[blocks][own])
        tied, best = table["candidate"][table["tied"]].astype(int), table.iloc[0]
        row = {"blocks": blocks, "method": name, "steps": int(best["candidate"])}
        rows.append(
            row
            | {
                "tied_from": tied.min(),
                "tied_to": tied.max(),
                "gap": best["gap"],
                "at_limit": tied.max() == _SOLVERS[name][1][-1],
            }
        )
    return pd.DataFrame(rows)


def step_findings(table: pd.DataFrame) -> Iterator[str]:
    for method, rows in table.groupby("method", sort=False):
        counts = [
            "none"
            if row.gap > FAR
            else f"{row.steps} ({row.tied_from} to {row.tied_to}{' or more' * row.at_limit})"
            for row in rows.itertuples()
        ]
        yield f"Steps of {method} that each block's read-out matches: {', '.join(counts)}."


def steps(table: pd.DataFrame) -> list[go.Figure]:
    matched = table.assign(low=table["tied_from"], high=table["tied_to"])[table["gap"] <= FAR]
    return curves(matched, "blocks", "steps", facet="method")
