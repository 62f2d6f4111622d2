"""Where does the model carry what sets two prompts apart?"""

from functools import partial
from typing import Any, Literal

import pandas as pd
import plotly.graph_objects as go

from mechicl.errors import NotApplicable, look_up
from mechicl.hooks import require_heads
from mechicl.model import Model
from mechicl.probes.causal.patching import (
    PROMPTS,
    Corruption,
    Pair,
    Patch,
    apply_patches,
    overwrite,
    token_pairs,
)
from mechicl.probes.registry import register
from mechicl.probes.representation.streams import depths
from mechicl.probes.tables import head_names
from mechicl.report.figures import heatmaps


def _copy_over(columns: dict[str, Any], layer: int, hook: str, where: tuple[Any, ...]) -> Patch:
    return Patch(
        {"layer": layer} | columns,
        layer,
        hook,
        lambda passes: partial(overwrite, where, passes.clean[hook]),
    )


def _entering_streams(model: Model) -> dict[int, str]:
    """The hook point of the stream that enters each block, or else of what left the one before."""
    parts, after = dict(model.named_parts()), depths(model)
    hooks = {}
    for layer in (site.layer for site in model.sites("resid")):
        own = f"blocks.{layer}.hook_resid_pre"
        if hook := own if own in parts else after.get(layer):
            hooks[layer] = hook
    return hooks


def _draw(table: pd.DataFrame) -> list[go.Figure]:
    if "position" in table and "head" in table:
        return heatmaps(table.assign(head=head_names(table)), "token", "head", "recovered")
    across = next(name for name in ("token", "head", "part") if name in table)
    return heatmaps(table, across, "layer", "recovered")


@register(draw=_draw)
def activation_patching(
    model: Model,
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
    names = model.layout.token_names(points)
    tokens = [({"position": i, "token": name}, i) for i, name in enumerate(names)]
    heads, everywhere = model.sites("head"), slice(None)
    layers = model.sites("attn") + model.sites("mlp")
    streams = _entering_streams(model).items()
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
    if not patches:
        raise NotApplicable(f"{model.name} has no sites to patch by {by}.")
    pairs = token_pairs(model, clean, corrupted, corrupt, prompts, seed)
    return apply_patches(model, patches, {patch.hook for patch in patches}, pairs)
