"""Replacing parts of a model."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal, TypeAlias, get_args

import torch
from jaxtyping import Float
from torch import Tensor

from mechicl.errors import look_up
from mechicl.hooks.recording import Edit, Replay, measurement, record
from mechicl.hooks.sites import Sites, parse_sites
from mechicl.model import Origin, Transformer
from mechicl.model.edits import digest
from mechicl.model.sites import Site
from mechicl.model.tokens import TOKEN_KINDS, TokenKind, Tokens, point_count
from mechicl.predictor import Inputs, Labels, as_prompts
from mechicl.seeding import Stream
from mechicl.tasks import Prompts, Task

Mode: TypeAlias = Literal["zero", "mean", "resample"]
MODES: tuple[Mode, ...] = get_args(Mode)
REFERENCE_PROMPTS = 256


@dataclass(frozen=True)
class Intervention:
    sites: tuple[Site, ...]
    mode: Mode = "mean"
    tokens: TokenKind = "all"

    def __post_init__(self) -> None:
        look_up("replacement", self.mode, dict.fromkeys(MODES))
        look_up("kind of token", self.tokens, TOKEN_KINDS)

    def __str__(self) -> str:
        where = "" if self.tokens == "all" else f" at {self.tokens}"
        return f"{'+'.join(map(str, self.sites)) or 'nothing'} ({self.mode}{where})"


class Reference:
    """What replaces an activation, taken from prompts of `task` that are never scored."""

    def __init__(self, model: Transformer, task: Task, seed: int) -> None:
        self.model, self.task, self.seed = model, task, seed
        self._drawn: dict[int, Prompts] = {}
        self._means: dict[tuple[str, int], Tensor] = {}
        self._means_digest: int | None = None

    def _prompts(self, length: int) -> Tokens:
        points = max(self.task.points, point_count(length))
        if points not in self._drawn:
            task = self.task.replace(points=points, query="next")
            self._drawn[points] = task.prompts(REFERENCE_PROMPTS, self.seed, Stream.REFERENCE)
        return self.model.to_tokens(self._drawn[points].xs, self._drawn[points].ys)

    def means(self, names: set[str], tokens: Tokens) -> dict[str, Tensor]:
        """The mean activation at each position."""
        length = tokens.shape[1]
        prompts = self._prompts(length)
        if self.model.is_hooked:
            # A hook may act differently from call to call, or on the last position.
            return self._take_means(names, prompts[:, :length])
        key = prompts.shape[1]
        if missing := {name for name in names if (name, key) not in self._means}:
            taken = self._take_means(missing, prompts)
            self._means |= {(name, key): mean for name, mean in taken.items()}
        return {name: self._means[name, key][:, :length].to(tokens) for name in names}

    def forget_stale_means(self) -> None:
        if (now := digest(self.model)) != self._means_digest:
            self._means, self._means_digest = {}, now

    def _take_means(self, names: set[str], prompts: Tokens) -> dict[str, Tensor]:
        totals: dict[str, Tensor] = {}
        for rows in self.model.batches(prompts):
            for name, values in record(self.model, prompts[rows], names)[1].items():
                totals[name] = totals.get(name, 0) + values.sum(0, keepdim=True)
        return {name: total / len(prompts) for name, total in totals.items()}

    def donors(self, names: set[str], tokens: Tokens) -> dict[str, Tensor]:
        """The activations of another prompt.

        A hash of the first pair picks it (of the first input alone, for the first token), so that
        it depends neither on the batch nor on anything that a prediction may not see.
        """
        prompts = self._prompts(tokens.shape[1])[:, : tokens.shape[1]]
        bits = tokens[:, :2].float().contiguous().view(torch.int32).long()
        first, pair = (bits.sum(-1).cumsum(1) % 1_000_003 % len(prompts)).T[[0, -1]]
        # A user's hooks expect prompts of the full length.
        _, start = record(self.model, prompts[first, : None if self.model.is_hooked else 1], names)
        _, rest = record(self.model, prompts[pair], names)
        return {name: torch.cat([start[name][:, :1], rest[name][:, 1:]], dim=1) for name in names}


def _replace(sites: list[Site], rows: slice, values: Tensor | None, activation: Tensor) -> Tensor:
    heads = [site.head for site in sites if site.head is not None]
    where = (slice(None), rows, heads or slice(None))
    activation = activation.clone()
    activation[where] = 0 if values is None else values[where]
    return activation


def edits_for(intervention: Intervention, values: dict[str, Tensor]) -> dict[str, Edit]:
    """Hooks that put `values` at the intervention's sites, or 0 where there are none."""
    groups, rows = defaultdict(list), TOKEN_KINDS[intervention.tokens]
    for site in intervention.sites:
        groups[site.hook].append(site)
    return {
        name: partial(_replace, sites, rows, values.get(name)) for name, sites in groups.items()
    }


class Ablator:
    """Many interventions on one model. Each starts from the clean stream at its first layer."""

    def __init__(self, model: Transformer, task: Task | None = None, seed: int = 0) -> None:
        self.model, self.reference = model, Reference(model, task or model.task, seed)

    def edits(
        self, interventions: Sequence[Intervention], tokens: Tokens
    ) -> Iterator[dict[str, Edit]]:
        """For each intervention, the hooks that carry it out on these tokens."""
        values: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for mode, source in (("mean", self.reference.means), ("resample", self.reference.donors)):
            if names := {
                site.hook for each in interventions if each.mode == mode for site in each.sites
            }:
                values[mode] = source(names, tokens)
        return (edits_for(each, values[each.mode]) for each in interventions)

    @measurement
    def predict(
        self, interventions: Sequence[Intervention], xs: Inputs, ys: Labels
    ) -> Float[Tensor, "intervention batch point y_dim"]:
        model, (xs, ys) = self.model, as_prompts(xs, ys)
        all_tokens = model.to_tokens(xs, ys)
        if any(each.mode == "mean" and each.sites for each in interventions):
            self.reference.forget_stale_means()
        starts = [
            min((s.layer for s in each.sites), default=len(model.blocks) - 1)
            for each in interventions
        ]
        outputs = []
        for rows in model.batches(all_tokens):
            tokens = all_tokens[rows]
            # For a single intervention, a clean pass would cost more than it saves.
            replay = Replay(model, tokens, starts if len(starts) > 1 else ())
            batch = map(replay.predict, starts, self.edits(interventions, tokens))
            outputs.append(torch.stack(list(batch)))
        return torch.cat(outputs, dim=1).to(ys)


class Ablated:
    """It follows its model: hooks and edits made later count from then on."""

    def __init__(self, ablator: Ablator, intervention: Intervention) -> None:
        self.ablator, self.intervention = ablator, intervention
        self.task, self.max_points = ablator.model.task, ablator.model.max_points
        self._name: str | None = None

    @property
    def name(self) -> str:
        return self._name or f"{self.ablator.model.name} without {self.intervention}"

    @name.setter
    def name(self, name: str) -> None:
        self._name = name

    @property
    def origin(self) -> Origin | None:
        return self.ablator.model.origin

    def predict(self, xs: Inputs, ys: Labels) -> Labels:
        return self.ablator.predict([self.intervention], xs, ys)[0]


def ablate(
    model: Transformer,
    sites: Sites,
    mode: Mode = "mean",
    tokens: TokenKind = "all",
    *,
    task: Task | None = None,
    seed: int = 0,
) -> Ablated:
    """The model with `sites` replaced, as a Predictor. The model itself is not changed.

    Means and donors come from `task`, by default the training task, whatever is tested later.
    """
    return Ablated(
        Ablator(model, task, seed), Intervention(parse_sites(model, sites), mode, tokens)
    )
