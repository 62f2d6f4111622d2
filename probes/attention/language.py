"""The heads of a pretrained language model, scored as the small models' are."""

from collections.abc import Callable
from functools import partial

import pandas as pd
import torch
from torch import Tensor

from mechicl.errors import UserError
from mechicl.hooks import measurement
from mechicl.language import LanguageModel
from mechicl.probes.attention.patterns import (
    KeyMask,
    Pattern,
    Statistic,
    attention_to,
    earlier_copies,
    one_back,
    score_heads,
    successors,
)
from mechicl.probes.behaviour.few_shot import MAX_PROMPTS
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
    return earlier_copies(tokens[:, :, None] == tokens[:, None])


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
    return _score(model, lambda tokens: successors(_copies(tokens)), prompts, seed)


def duplicate_token(model: LanguageModel, *, prompts: int = PROMPTS, seed: int = 0) -> pd.DataFrame:
    """Attention to an earlier copy of the query, on 50 random tokens repeated."""
    return _score(model, _copies, prompts, seed)


def previous_token(model: LanguageModel, *, prompts: int = PROMPTS, seed: int = 0) -> pd.DataFrame:
    """Attention to the token before, on 50 random tokens repeated."""
    return _score(model, lambda tokens: one_back(tokens.shape[1]), prompts, seed)
