"""Finding circuits: induction heads, their controls, and the fewest heads that do the task."""

from collections import Counter
from collections.abc import Sequence

import pandas as pd
import torch

from mechicl.errors import NotApplicable, UserError
from mechicl.evaluation import Test
from mechicl.evaluation.estimates import Estimate
from mechicl.hooks import (
    PROMPTS,
    Ablator,
    Intervention,
    Mode,
    Site,
    all_sites,
    head_site,
    require_heads,
)
from mechicl.model import Transformer
from mechicl.probes import heads
from mechicl.probes.ablation import Effects, measure_effects
from mechicl.seeding import Stream, generator
from mechicl.tasks import Task

# A head has a pattern if its score is at least this share of the way from chance to 1.
CLEAR_PATTERN = 0.3
CONTROL_DRAWS = 5


def with_clear_pattern(scores: pd.DataFrame) -> list[Site]:
    """Highest score first."""
    ranked = scores.sort_values("score", ascending=False)
    clear = ranked[ranked["score"] - ranked["chance"] >= CLEAR_PATTERN * (1 - ranked["chance"])]
    return list(map(head_site, clear["layer"], clear["head"]))


def with_controls(
    ranked: Sequence[Site], heads_per_layer: int, seed: int
) -> tuple[tuple[Site, ...], list[tuple[Site, ...]]]:
    """The best heads, and random sets of as many other heads from the same layers.

    At most half of a layer is taken, since the control needs the other half.
    """
    chosen: list[Site] = []
    for site in ranked:
        if sum(other.layer == site.layer for other in chosen) < heads_per_layer // 2:
            chosen.append(site)
    rng, controls = generator(Stream.RESAMPLE, seed), []
    for _ in range(CONTROL_DRAWS):
        control: list[Site] = []
        for layer, count in Counter(site.layer for site in chosen).items():
            order = (
                head_site(layer, h) for h in torch.randperm(heads_per_layer, generator=rng).tolist()
            )
            control += [site for site in order if site not in chosen][:count]
        controls.append(tuple(control))
    return tuple(chosen), controls


def induction_heads(
    model: Transformer, *, prompts: int = PROMPTS, seed: int = 0, task: Task | None = None
) -> pd.DataFrame:
    """Heads that match prefixes, copy what they attend to, and that the model needs.

    Such heads stand in for each other, so need is judged by mean-ablating all of them together.
    `fed_by` names the previous-token heads whose output a head's keys read more than by chance.
    """
    matching, copying, previous = (
        probe(model, prompts=prompts, seed=seed, task=task)
        for probe in (heads.prefix_matching, heads.copying, heads.previous_token)
    )
    matching = matching.assign(copying=copying["score"])
    candidates = with_clear_pattern(matching[copying["low"] > 0])
    rows = []
    if candidates:
        feeders = set(with_clear_pattern(previous))
        links = (
            heads.composition(model).query("kind == 'K' and score > chance")
            if model.cfg.n_layers > 1
            else None
        )
        groups = [tuple(candidates), *((site,) for site in candidates)]
        test = Test("", task or model.task)
        effects = measure_effects(
            Ablator(model, seed=seed), list(map(Intervention, groups)), test, prompts, seed
        ).table()
        for index, site in enumerate(candidates if effects["low"][0] > 0 else [], 1):
            own = f"layer == {site.layer} and head == {site.head}"
            sources = (
                []
                if links is None
                else map(head_site, *links.query(own)[["from_layer", "from_head"]].T.to_numpy())
            )
            rows.append(
                matching.query(own).to_dict("records")[0]
                | {"fed_by": " ".join(str(source) for source in sources if source in feeders)}
                | {"error": effects["intact"][0], "error_without_it": effects["error"][index]}
                | {"error_without_all": effects["error"][0]}
            )
    columns = ["layer", "head", "score", "chance", "copying", "fed_by", "error"]
    return pd.DataFrame(rows, columns=[*columns, "error_without_it", "error_without_all"])


def minimal_circuit(
    model: Transformer,
    *,
    keep: float = 0.9,
    mode: Mode = "mean",
    prompts: int = PROMPTS,
    seed: int = 0,
    task: Task | None = None,
) -> pd.DataFrame:
    """A set of heads that keeps the share `keep` of the model's gain over predicting 0.

    The search is greedy: no head can be dropped from the result, but a smaller set may exist.
    `kept` is measured on prompts that the search never saw.
    """
    require_heads(model)
    if not 0 < keep <= 1:
        raise UserError(f"keep must be above 0 and at most 1, got {keep}.")
    ablator, test, every = (
        Ablator(model, seed=seed),
        Test("", task or model.task),
        all_sites(model, "head"),
    )

    def without(removals: list[list[Site]], on_seed: int) -> Effects:
        return measure_effects(
            ablator, [Intervention(tuple(s), mode) for s in removals], test, prompts, on_seed
        )

    def searched(removals: list[list[Site]]) -> torch.Tensor:
        return _share_kept(model, without(removals, seed + 1)).draws[0]

    removed: list[Site] = []
    while remaining := [site for site in every if site not in removed]:
        alone = searched([[*removed, site] for site in remaining])
        before = len(removed)
        for index in alone.argsort(descending=True).tolist():
            trial = [*removed, remaining[index]]
            if alone[index] >= keep and searched([trial])[0] >= keep:
                removed = trial
        if len(removed) == before:
            break
    rows = [(site.layer, site.head, site not in removed) for site in every]
    table = pd.DataFrame(rows, columns=["layer", "head", "in_circuit"])
    effects = without([removed], seed)
    errors = effects.table().iloc[0][["error", "intact", "zero_error"]]
    return table.assign(**_share_kept(model, effects)[0].columns("kept"), **errors)


def _share_kept(model: Transformer, effects: Effects) -> Estimate:
    gain = effects.zero.draws - effects.intact.draws
    if gain[0] <= 0:
        raise NotApplicable(f"{model.name} does no better than predicting 0: it has no circuit.")
    return Estimate((effects.zero.draws[:, None] - effects.ablated.draws) / gain[:, None])
