"""Which heads can read what an earlier head writes?"""

from collections.abc import Iterator

import pandas as pd
import plotly.graph_objects as go
import torch
from einops import einsum, rearrange
from torch import Tensor

from mechicl.errors import NotApplicable, UserError
from mechicl.hooks import measurement, require_heads
from mechicl.model import Transformer
from mechicl.probes.attention.scoring import require_attention
from mechicl.probes.registry import register
from mechicl.probes.tables import head_names, largest_first
from mechicl.probes.wording import Wording, with_values
from mechicl.report import heatmaps
from mechicl.table_text import cell_text as number

_INPUTS = {"Q": "queries", "K": "keys", "V": "values"}
_HEADING = "composition score"
# Random matrices stay well under this many times chance.
_CLEARLY = 1.5
_WORDING = Wording(
    "Which heads can read what an earlier head writes?",
    "A cell is how much of an earlier head's output the weights of a later head's queries, keys or "
    "values take in, from 0 to 1. It comes from the weights alone, so it shows what a head can "
    "read. Path patching shows what it does read.",
    {
        "from_layer": "earlier layer",
        "from_head": "earlier head",
        "layer": "later layer",
        "head": "later head",
        "kind": "read by",
        "score": _HEADING,
    },
)


def _draw(table: pd.DataFrame) -> list[go.Figure]:
    named = table.assign(
        earlier_head=head_names(table, "from_"),
        later_head=head_names(table),
        input="Into the " + table["kind"].map(_INPUTS),
    )
    headings = {"score": _HEADING}
    return heatmaps(
        named, "earlier_head", "later_head", "score", "input", (0, 0.5), headings=headings
    )


def _pairs(table: pd.DataFrame) -> pd.Series:
    reader = table["kind"].map(_INPUTS) + " of " + head_names(table)
    return head_names(table, "from_") + " into the " + reader


def _findings(table: pd.DataFrame) -> Iterator[str]:
    chance, pairs = table["chance"].iloc[0], table.sort_values("score", ascending=False)
    names, clear = _pairs(pairs), pairs["score"] >= _CLEARLY * chance
    if clear.any():
        yield f"The weights connect {with_values(names[clear], pairs['score'][clear])}."
    else:
        yield f"No two heads are clearly connected. The most is {number(pairs['score'].max())}."
    yield f"Random weights would score {number(chance)}."


@register(
    draw=_draw,
    findings=_findings,
    needs=[require_heads, require_attention],
    value="score",
    wording=_WORDING,
    lines=_pairs,
    readable=largest_first("score"),
)
@measurement
def composition(model: Transformer) -> pd.DataFrame:
    """Find which heads are able to read what an earlier head writes (Elhage et al.).

    Returns a row for each pair of heads and each `kind` of input: Q, K or V. Its `score` runs from
    0 to 1, and random matrices score `chance`. It comes from the weights alone, with LayerNorm
    folded in, so confirm a link with `path_patching`.
    """
    if model.cfg.n_layers < 2:
        raise NotApplicable("Composition needs at least two layers.")
    if not all(weight.isfinite().all() for weight in model.parameters()):
        raise UserError(f"{model.name} has weights that are not finite.")

    def folded(weights: Tensor) -> Tensor:
        if not model.architecture.layer_norm:
            return weights.cpu().double()
        gains = torch.stack([block.get_parameter("ln1.w") for block in model.blocks])
        weights = (weights * gains[:, None, :, None]).cpu().double()
        return weights - weights.mean(2, keepdim=True)

    def unit_gram(matrices: Tensor) -> Tensor:
        norms = matrices.square().sum((2, 3), keepdim=True).clamp(min=1e-300)
        return rearrange(matrices @ matrices.mT / norms, "layer head a b -> layer head (a b)")

    qk, ov = folded(model.W_Q) @ folded(model.W_K).mT, folded(model.W_V) @ model.W_O.cpu().double()
    written, tables = unit_gram(ov.mT), []
    for kind, reader in {"Q": qk, "K": qk.mT, "V": ov}.items():
        # |AB|² is the inner product of AᵀA and BBᵀ.
        axes = "from_layer from_head x, layer head x -> from_layer from_head layer head"
        scores = einsum(written, unit_gram(reader), axes).clamp(min=0).sqrt()
        names = ["from_layer", "from_head", "layer", "head"]
        pairs = pd.MultiIndex.from_product(map(range, scores.shape), names=names).to_frame(
            index=False
        )
        tables.append(pairs.assign(kind=kind, score=scores.flatten().numpy()))
    table = pd.concat(tables).query("from_layer < layer").reset_index(drop=True)
    return table.assign(chance=model.cfg.d_model**-0.5)
