"""Patching activations from clean prompts into corrupted ones."""

import warnings
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import Any, Literal, NamedTuple, TypeAlias

import pandas as pd
import torch
from torch import Generator, Tensor

from mechicl.errors import NotApplicable, UserError, look_up
from mechicl.evaluation.estimates import Estimate, RunningMean
from mechicl.hooks import LABEL_SCALE, Edit, Replay, Site, hooked, measurement, record
from mechicl.model import Model
from mechicl.probes.representation.streams import centred
from mechicl.progress import tracked
from mechicl.seeding import Stream, generator
from mechicl.tasks import Prompts, Regression, Task
from mechicl.tasks.layouts import Symbols, Tokens
from mechicl.tasks.prompts import Points

Pair: TypeAlias = tuple[Points, Points]
Cache: TypeAlias = dict[str, Tensor]
Corruption: TypeAlias = Literal["labels", "inputs"]
PROMPTS = 64
# A squared difference under this share of the whole one is float32's rounding.
_ROUNDING = 1e-8


class Passes:
    """One batch of corrupted `tokens`, and the activations of their `clean` counterparts."""

    def __init__(self, model: Model, tokens: Tokens, clean: Cache) -> None:
        self.model, self.tokens, self.clean = model, tokens, clean
        self._latest: dict[Site, Cache] = {}

    @cached_property
    def _outputs(self) -> Cache:
        sites = self.model.sites("attn") + self.model.sites("mlp")
        return record(self.model, self.tokens, [site.hook for site in sites])[1]

    def direct_from(self, sender: Site) -> Cache:
        """Later queries, keys and values, with a clean `sender` and all other outputs frozen."""
        if sender not in self._latest:
            edits: dict[str, Edit] = {
                name: partial(overwrite, (), values)
                for name, values in self._outputs.items()
                if name != Site(sender.layer, "attn").hook
            }
            where = (slice(None), sender.head)
            edits[sender.hook] = partial(overwrite, where, self.clean[sender.hook])
            later = {s.layer for s in self.model.sites("head") if s.layer > sender.layer}
            names = [input_hook(layer, kind) for layer in later for kind in "QKV"]
            with hooked(self.model, edits):
                self._latest = {sender: record(self.model, self.tokens, names)[1]}
        return self._latest[sender]


def input_hook(layer: int, kind: str) -> str:
    return f"blocks.{layer}.attn.hook_{kind.lower()}"


class Patch(NamedTuple):
    """`build` makes the edit of `hook` for one batch."""

    columns: dict[str, Any]
    layer: int
    hook: str
    build: Callable[[Passes], Edit]


def _other_labels(task: Task, prompts: Prompts, rng: Generator) -> Pair:
    if isinstance(task, Regression):
        return prompts.xs, task.relabel(prompts.xs, rng)
    if isinstance(task.layout, Symbols):  # the labels are the context's own tokens
        return _other_inputs(task, prompts, rng)
    return prompts.xs, task.held_out().sample(len(prompts.xs), rng).ys


def _other_inputs(task: Task, prompts: Prompts, rng: Generator) -> Pair:
    context = task.held_out().sample(len(prompts.xs), rng).xs[:, :-1]
    return torch.cat([context, prompts.xs[:, -1:]], dim=1), prompts.ys


def token_pairs(
    model: Model,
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
def apply_patches(
    model: Model,
    patches: list[Patch],
    needs: set[str],
    pairs: Iterator[tuple[Tokens, Tokens]],
) -> pd.DataFrame:
    """With normalised labels, the scale that predictions get lies outside every block. It is held
    at its clean value, and `label_scale` is the share that this alone restores.
    """
    scales = [site.hook for site in model.sites(LABEL_SCALE)]
    sums = RunningMean()
    whole_gap = by_scale = left = 0.0
    for all_clean, all_corrupted in pairs:
        for rows in model.batches(all_clean):
            tokens = all_corrupted[rows]
            _, clean = record(model, all_clean[rows], [*needs, *scales])
            held = {name: partial(overwrite, (), clean[name]) for name in scales}
            replay = Replay(model, tokens, {patch.layer for patch in patches})
            passes, last = Passes(model, tokens, clean), max(patch.layer for patch in patches)
            outputs = [
                replay.outputs(patch.layer, {patch.hook: patch.build(passes)} | held)[:, -1]
                for patch in tracked("Patching", patches)
            ]
            # Both by the same kernels, so that equal prompts leave a gap of exactly 0.
            good = model.outputs(all_clean[rows])[:, -1:]
            bad = replay.outputs(last, held)[:, -1:]
            moved = centred(model.task, torch.stack(outputs, dim=1) - bad)
            gap = centred(model.task, good - bad).expand_as(moved)
            sums.add(torch.stack([moved * gap, gap**2, moved**2], dim=-1).mean(2))
            if held:
                unscaled = replay.outputs(last, {})[:, -1:]
                whole_gap += float((good - unscaled).square().sum())
                by_scale += float(((bad - unscaled) * (good - unscaled)).sum())
                left += float((good - bad).square().sum())
    if left < _ROUNDING * whole_gap:
        raise NotApplicable(
            f"These prompts differ only in the scale of their labels, which {model.name} carries "
            "around its blocks. The label scale alone restores the whole prediction."
        )
    along, gap, change = sums.result().draws.unbind(-1)
    if not gap[0].any():
        warnings.warn("Clean and corrupted prompts give the same last prediction.", stacklevel=1)
    table = pd.DataFrame([patch.columns for patch in patches])
    recovered = Estimate(along / gap.where(gap > 0, torch.nan))
    table = table.assign(**recovered.columns("recovered"), change=change[0].sqrt().numpy())
    return table.assign(label_scale=by_scale / whole_gap) if whole_gap else table


def overwrite(where: tuple[Any, ...], values: Tensor, activation: Tensor) -> Tensor:
    activation = activation.clone()
    activation[:, *where] = values[:, *where]
    return activation
