"""All edges by attribution, against the usual hooks on each head's own input and result.

The peer is a HookedTransformer, which needs transformer-lens 3.9.
"""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from einops import einsum
from torch import Tensor

from benchmarks.timing import Row, seconds
from mechicl import Architecture
from mechicl.hooks.wiring import Wiring
from mechicl.probes.causal.contrasts import Contrast, drawn_contrasts
from mechicl.probes.causal.edge_scores import EdgeScorer
from mechicl.tasks import named_task

PROMPTS, STEPS = 8, 5
_PEER_BATCH = 4


def _peer_batch(peer: Any, batch: Contrast) -> tuple[Tensor, Tensor]:
    """Each edge's summed attribution, and the summed gap in the divergence."""
    senders, receivers = ["blocks.0.hook_resid_pre"], []
    for layer in range(peer.cfg.n_layers):
        block, count = f"blocks.{layer}", 1 + layer * (peer.cfg.n_heads + 1)
        senders += [f"{block}.attn.hook_result", f"{block}.hook_mlp_out"]
        receivers += [(f"{block}.hook_{kind}_input", count) for kind in "qkv"]
        receivers.append((f"{block}.hook_mlp_in", count + peer.cfg.n_heads))
    receivers.append((f"{block}.hook_resid_post", count + peer.cfg.n_heads + 1))

    def by_part(values: Tensor) -> Tensor:
        return values if values.ndim == 4 else values[:, :, None]

    with torch.no_grad():
        whole, clean = peer.run_with_cache(batch.clean, names_filter=senders)
        empty, corrupted = peer.run_with_cache(batch.corrupted, names_filter=senders)
    differences = torch.cat([by_part(clean[name] - corrupted[name]) for name in senders], dim=2)
    scores: dict[str, Any] = {name: 0 for name, _ in receivers}

    def score(name: str, count: int, gradient: Tensor, hook: Any) -> None:
        pattern = "b pos receiver d, b pos sender d -> receiver sender"
        scores[name] += einsum(by_part(gradient), differences[:, :, :count], pattern)

    backward = [(name, partial(score, name, count)) for name, count in receivers]
    for step in range(STEPS):
        start = corrupted[senders[0]].lerp(clean[senders[0]], (step + 0.5) / STEPS)
        forward = [(senders[0], lambda _, hook, start=start: start.requires_grad_())]
        with peer.hooks(forward, backward):
            (-(peer(batch.clean) - whole)[:, -2].square().sum()).backward()
    flat = torch.cat([each.flatten() for each in scores.values()])
    return flat / STEPS, (whole - empty)[:, -2].square().sum()


def _peer_scores(peer: Any, prompts: Contrast) -> Tensor:
    starts = range(0, PROMPTS, _PEER_BATCH)
    batches = [_peer_batch(peer, prompts.part(slice(i, i + _PEER_BATCH))) for i in starts]
    return sum(scores for scores, _ in batches) / sum(gap for _, gap in batches)


def edges(_: Path) -> Iterator[Row]:
    model = Architecture(layers=12, heads=8, width=256).make(named_task("linear", dim=20))
    (prompts,) = drawn_contrasts(model, "prompt", 0, prompts=PROMPTS)
    peer: Any = model.to_transformer_lens().requires_grad_(False)
    found: dict[str, Tensor] = {}

    def attribute() -> None:
        scorer = EdgeScorer(Wiring(model), "divergence")
        found["own"] = scorer.attributed([prompts], STEPS).draws[0]

    own = seconds(attribute)
    work = f"{len(found['own']):,} edges by attribution, 12 x 256, {PROMPTS} prompts"
    if type(peer).__name__ != "HookedTransformer":
        yield Row(work, own, note="the peer needs transformer-lens 3.9")
        return
    peer.set_use_attn_result(True)
    peer.set_use_split_qkv_input(True)
    peer.set_use_hook_mlp_in(True)
    theirs = seconds(lambda: found.update(peer=_peer_scores(peer, prompts)))
    apart = float((found["own"] - found["peer"]).abs().max() / found["peer"].abs().max())
    assert apart < 1e-4, apart
    yield Row(work, own, theirs, "2x", f"HookedTransformer; scores agree to {apart:.0e}")
