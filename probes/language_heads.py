"""The heads of a pretrained language model, scored as the small models' are."""

from collections.abc import Callable
from functools import partial

import pandas as pd
import torch
from torch import Tensor

from mechicl.errors import NotApplicable, UserError
from mechicl.hooks import Intervention, Site, edits_for, hooked, measurement
from mechicl.language import LanguageModel
from mechicl.probes import patterns
from mechicl.probes.circuits import with_clear_pattern, with_controls
from mechicl.probes.language_intervals import difference_columns
from mechicl.probes.language_tasks import (
    CLASSES,
    MAX_PROMPTS,
    commonest_label_correct,
    synthetic_correct,
    synthetic_scripts,
)
from mechicl.probes.patterns import KeyMask, Pattern, Statistic, attention_to, score_heads
from mechicl.seeding import Stream, generator

PROMPTS = 16
_BATCH = 8


def repeated_tokens(model: LanguageModel, prompts: int, seed: int, length: int = 50) -> Tensor:
    """A start token if the model has one, then `length` distinct random tokens, twice."""
    if not 1 <= prompts <= MAX_PROMPTS:
        raise UserError(f"prompts must be from 1 to {MAX_PROMPTS:,}.")
    rng, ordinary = generator(Stream.TEST, f"tokens{seed}"), model.ordinary_tokens
    once = [
        ordinary[torch.randperm(len(ordinary), generator=rng)[:length]].tolist()
        for _ in range(prompts)
    ]
    return torch.tensor([model.start + 2 * tokens for tokens in once])


def _copies(tokens: Tensor) -> KeyMask:
    return patterns.earlier_copies(tokens[:, :, None] == tokens[:, None])


@measurement
def _score(
    model: LanguageModel, keys: Callable[[Tensor], KeyMask], prompts: int, seed: int
) -> pd.DataFrame:
    def checked(statistic: Statistic, pattern: Pattern) -> tuple[Tensor, Tensor]:
        model.require_finite(pattern, "attention weights")
        return statistic(pattern)

    batches = repeated_tokens(model, prompts, seed).split(_BATCH)
    return score_heads(
        model, ((tokens, partial(checked, attention_to(keys(tokens)))) for tokens in batches)
    )


def prefix_matching(model: LanguageModel, *, prompts: int = PROMPTS, seed: int = 0) -> pd.DataFrame:
    """Attention to the token after an earlier copy of the query, on 50 random tokens repeated."""
    return _score(model, lambda tokens: patterns.successors(_copies(tokens)), prompts, seed)


def duplicate_token(model: LanguageModel, *, prompts: int = PROMPTS, seed: int = 0) -> pd.DataFrame:
    """Attention to an earlier copy of the query, on 50 random tokens repeated."""
    return _score(model, _copies, prompts, seed)


def previous_token(model: LanguageModel, *, prompts: int = PROMPTS, seed: int = 0) -> pd.DataFrame:
    """Attention to the token before, on 50 random tokens repeated."""
    return _score(model, lambda tokens: patterns.previous_token(tokens.shape[1]), prompts, seed)


def induction_ablation(
    model: LanguageModel, *, examples: int = 20, prompts: int = PROMPTS, seed: int = 0
) -> pd.DataFrame:
    """Retrieval accuracy with the induction heads zeroed, and with as many others of their layers.

    Only queries that have occurred before count. The interval is that of the paired change, over
    prompts, for the heads that were drawn.
    """
    if examples < CLASSES:
        raise UserError(f"examples must be at least {CLASSES}, so that a word recurs.")
    model.require_hooks("attn.hook_z", "the outputs of single heads")
    ranked = with_clear_pattern(prefix_matching(model, seed=seed + 1))
    top, controls = with_controls(ranked, model.cfg.n_heads, seed)
    if not top:
        raise NotApplicable(f"No head of {model.name} matches prefixes clearly.")
    scripts, classes = synthetic_scripts(model, True, examples, prompts, seed)

    def accuracy(sites: tuple[Site, ...]) -> Tensor:
        with hooked(model, edits_for(Intervention(sites, "zero"), {})):
            return synthetic_correct(model, scripts, classes)[:, CLASSES:]

    random = torch.stack([accuracy(sites) for sites in controls]).mean(0)
    scores = torch.stack([accuracy(()), accuracy(top), random], dim=-1)
    columns = {
        "without": ["nothing", "induction heads", "random heads"],
        "accuracy": scores.mean((0, 1)).numpy(),
    }
    table = pd.DataFrame(columns | difference_columns(scores - scores[..., :1], "change"))
    table.loc[0, ["low", "high"]] = 0.0  # the intact model against itself
    names = " ".join(map(str, top))
    if spared := " ".join(str(site) for site in ranked if site not in top):
        names += f" (not {spared}, to leave room for the control)"
    commonest = float(commonest_label_correct(classes)[:, CLASSES:].mean())
    return table.assign(
        chance=1 / CLASSES, commonest_label=commonest, heads=["", names, f"{len(top)} in each draw"]
    )
