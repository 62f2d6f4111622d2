"""Patching activations from clean prompts into corrupted ones.

TransformerLens's by-position patching counts positions on the last axis of the tokens, which here
is the token's width. Use these functions for anything by position.
"""

import warnings
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from typing import Any, Literal, NamedTuple, TypeAlias

import pandas as pd
import torch
from torch import Generator, Tensor

from mechicl.errors import NotApplicable, UserError, look_up
from mechicl.evaluation.bootstrap import Estimate, RunningMean
from mechicl.model import Transformer
from mechicl.model.tokens import X_TOKENS, Tokens, token_names
from mechicl.predictor import Inputs, Labels
from mechicl.probes.hooks import Edit, at_each_layer, hooked, measurement, record, require_heads
from mechicl.probes.sites import Site, all_sites, parse_sites
from mechicl.progress import tracked
from mechicl.seeding import Stream, generator
from mechicl.tasks import Prompts, Task

Pair: TypeAlias = tuple[Inputs, Labels]
Cache: TypeAlias = dict[str, Tensor]
Corruption: TypeAlias = Literal["labels", "inputs"]
PROMPTS = 64
MAX_PATHS = 5000


class Patch(NamedTuple):
    """`build` makes the edit of `hook` from the clean and the corrupted cache."""

    columns: dict[str, Any]
    layer: int
    hook: str
    build: Callable[[Cache, Cache], Edit]


def _other_labels(task: Task, prompts: Prompts, rng: Generator) -> Pair:
    return prompts.xs, task.relabel(prompts.xs, rng)


def _other_inputs(task: Task, prompts: Prompts, rng: Generator) -> Pair:
    context = task.sample(len(prompts.xs), rng).xs[:, :-1]
    return torch.cat([context, prompts.xs[:, -1:]], dim=1), prompts.ys


def _token_pairs(
    model: Transformer,
    clean: Pair | None,
    corrupted: Pair | None,
    corrupt: Corruption,
    prompts: int,
    seed: int,
) -> Iterator[tuple[Tokens, Tokens]]:
    if clean is not None and corrupted is not None:
        tokens = model.to_tokens(*clean), model.to_tokens(*corrupted)
        if tokens[0].shape != tokens[1].shape:
            raise UserError("Clean and corrupted prompts must have the same shape.")
        yield tokens
    elif clean is not None or corrupted is not None:
        raise UserError("Give both clean and corrupted prompts, or neither.")
    else:
        rng = generator(Stream.REFERENCE, f"corrupted{seed}")
        change = look_up("corruption", corrupt, {"labels": _other_labels, "inputs": _other_inputs})
        for block in model.task.blocks(prompts, seed):
            yield (
                model.to_tokens(block.xs, block.ys),
                model.to_tokens(*change(model.task, block, rng)),
            )


@measurement
def _apply(
    model: Transformer,
    patches: list[Patch],
    needs: set[str],
    pairs: Iterator[tuple[Tokens, Tokens]],
) -> pd.DataFrame:
    starts, sums = at_each_layer(model, "hook_resid_pre"), RunningMean()
    for all_clean, all_corrupted in pairs:
        for rows in model.batches(all_clean):
            good, clean = record(model, all_clean[rows], needs)
            bad, corrupted = record(model, all_corrupted[rows], needs | set(starts))
            outputs = []
            for patch in tracked("Patching", patches):
                with hooked(model, {patch.hook: patch.build(clean, corrupted)}):
                    resume = patch.layer, corrupted[starts[patch.layer]]
                    outputs.append(model(all_corrupted[rows], rows=X_TOKENS, resume=resume)[:, -1])
            good, bad = (output[:, X_TOKENS][:, -1:] for output in (good, bad))
            moved = torch.stack(outputs, dim=1) - bad
            gap = (good - bad).expand_as(moved)
            sums.add(torch.stack([moved * gap, gap**2, moved**2], dim=-1).mean(2))
    along, gap, change = sums.result().draws.unbind(-1)
    if not gap[0].any():
        warnings.warn("Clean and corrupted prompts give the same last prediction.", stacklevel=1)
    table = pd.DataFrame([patch.columns for patch in patches])
    recovered = Estimate(along / gap.where(gap > 0, torch.nan))
    return table.assign(**recovered.columns("recovered"), change=change[0].sqrt().numpy())


def _overwrite(where: tuple[Any, ...], values: Tensor, activation: Tensor) -> Tensor:
    activation = activation.clone()
    activation[:, *where] = values[:, *where]
    return activation


def _copy_over(columns: dict[str, Any], layer: int, hook: str, where: tuple[Any, ...]) -> Patch:
    return Patch(
        {"layer": layer} | columns,
        layer,
        hook,
        lambda clean, _: partial(_overwrite, where, clean[hook]),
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
    pairs = _token_pairs(model, clean, corrupted, corrupt, prompts, seed)
    return _apply(model, patches, {patch.hook for patch in patches}, pairs)


def _along_path(
    model: Transformer, sender: Site, receiver: Site, kind: str, clean: Cache, corrupted: Cache
) -> Edit:
    block = model.blocks[receiver.layer]
    difference = (clean[sender.hook] - corrupted[sender.hook])[:, :, sender.head]
    written = difference @ model.blocks[sender.layer].attn.W_O[sender.head]
    stream = corrupted[f"blocks.{receiver.layer}.hook_resid_pre"] + written
    weight, bias = (getattr(block.attn, f"{name}_{kind}") for name in ("W", "b"))
    values = block.attn.project(block.ln1(stream), weight, bias)
    return partial(_overwrite, (slice(None), receiver.head), values)


def path_patching(
    model: Transformer,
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
    require_heads(model)
    ends = [
        all_sites(model, "head") if s is None else parse_sites(model, s)
        for s in (senders, receivers)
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
            f"blocks.{r.layer}.attn.hook_{kind.lower()}",
            partial(_along_path, model, s, r, kind),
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
    pairs = _token_pairs(model, clean, corrupted, corrupt, prompts, seed)
    return _apply(model, patches, {site.hook for site in ends[0]}, pairs)
