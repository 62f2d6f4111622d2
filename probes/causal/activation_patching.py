"""Where does the model carry what sets two prompts apart?"""

from functools import partial
from typing import Any, Literal

import pandas as pd
import plotly.graph_objects as go

from mechicl.errors import look_up
from mechicl.hooks import all_sites, at_each_layer, require_heads
from mechicl.model import Transformer
from mechicl.model.tokens import token_names
from mechicl.probes.attention.patterns import head_names
from mechicl.probes.causal.patching import (
    PROMPTS,
    Corruption,
    Pair,
    Patch,
    apply_patches,
    overwrite,
    token_pairs,
)
from mechicl.report.figures import heatmaps


def _copy_over(columns: dict[str, Any], layer: int, hook: str, where: tuple[Any, ...]) -> Patch:
    return Patch(
        {"layer": layer} | columns,
        layer,
        hook,
        lambda passes: partial(overwrite, where, passes.clean[hook]),
    )


def activation_patching(
    model: Transformer,
    clean: Pair | None = None,
    corrupted: Pair | None = None,
    *,
    by: Literal["head", "layer", "position", "head-position"] = "head",
    corrupt: Corruption = "labels",
    prompts: int = PROMPTS,
    seed: int = 0,
) -> pd.DataFrame:
    """How much of the clean last prediction each patch restores: 0 for none, and 1 for all.

    A corrupted prompt has another function's labels, or other inputs in its context. A patch shows
    only the parts that carry what was corrupted.
    """
    points = model.task.points if clean is None else len(clean[0][0])
    tokens = [({"position": i, "token": name}, i) for i, name in enumerate(token_names(points))]
    heads, everywhere = all_sites(model, "head"), slice(None)
    layers = all_sites(model, "attn") + all_sites(model, "mlp")
    streams = enumerate(at_each_layer(model, "hook_resid_pre"))
    kinds = {
        "head": (
            _copy_over({"head": s.head}, s.layer, s.hook, (everywhere, s.head)) for s in heads
        ),
        "layer": (_copy_over({"part": s.part}, s.layer, s.hook, (everywhere,)) for s in layers),
        "position": (
            _copy_over(at, layer, hook, (i,)) for layer, hook in streams for at, i in tokens
        ),
        "head-position": (
            _copy_over({"head": s.head} | at, s.layer, s.hook, (i, s.head))
            for s in heads
            for at, i in tokens
        ),
    }
    patches = list(look_up("kind of patching", by, kinds))
    if by.startswith("head"):
        require_heads(model)
    pairs = token_pairs(model, clean, corrupted, corrupt, prompts, seed)
    return apply_patches(model, patches, {patch.hook for patch in patches}, pairs)


def patches(table: pd.DataFrame) -> list[go.Figure]:
    if "position" in table and "head" in table:
        return heatmaps(table.assign(head=head_names(table)), "token", "head", "recovered")
    across = next(name for name in ("token", "head", "part") if name in table)
    return heatmaps(table, across, "layer", "recovered")
