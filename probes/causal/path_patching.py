"""Which head passes information straight to which other?"""

from functools import partial
from itertools import product

import pandas as pd

from mechicl.errors import NotApplicable, UserError
from mechicl.hooks import Edit, Site, parse_sites, require_heads
from mechicl.model import Model
from mechicl.probes.attention.patterns import between_heads
from mechicl.probes.causal.patching import (
    PROMPTS,
    Corruption,
    Pair,
    Passes,
    Patch,
    apply_patches,
    input_hook,
    overwrite,
    token_pairs,
)
from mechicl.probes.registry import register

MAX_PATHS = 5000


def _along_path(sender: Site, receiver: Site, hook: str, passes: Passes) -> Edit:
    return partial(overwrite, (slice(None), receiver.head), passes.direct_from(sender)[hook])


@register(draw=between_heads("recovered"), needs=[require_heads])
def path_patching(
    model: Model,
    clean: Pair | None = None,
    corrupted: Pair | None = None,
    *,
    senders: str | list[str] | None = None,
    receivers: str | list[str] | None = None,
    corrupt: Corruption = "inputs",
    prompts: int = PROMPTS,
    seed: int = 0,
) -> pd.DataFrame:
    """As activation patching, along the direct path from a head to a later head's Q, K or V.

    By default the context's inputs are corrupted, since queries and keys mostly carry those.
    """
    ends = [
        model.sites("head") if s is None else parse_sites(model, s) for s in (senders, receivers)
    ]
    if any(site.part != "head" for sites in ends for site in sites):
        raise UserError("Paths run between heads, such as L0H1 and L1H2.")
    patches = [
        Patch(
            {
                "from_layer": s.layer,
                "from_head": s.head,
                "layer": r.layer,
                "head": r.head,
                "kind": kind,
            },
            r.layer,
            input_hook(r.layer, kind),
            partial(_along_path, s, r, input_hook(r.layer, kind)),
        )
        for kind, s, r in product("QKV", ends[0], ends[1])
        if s.layer < r.layer
    ]
    if not patches:
        raise NotApplicable(
            "There is no path: a sender must lie in an earlier layer than a receiver."
        )
    if len(patches) > MAX_PATHS:
        raise UserError(
            f"{len(patches):,} paths are over the limit of {MAX_PATHS:,}. Name the receivers."
        )
    pairs = token_pairs(model, clean, corrupted, corrupt, prompts, seed)
    return apply_patches(model, patches, {site.hook for site in ends[0]}, pairs)
