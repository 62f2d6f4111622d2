"""Prompts of examples for a language model, and its answers after each."""

from collections.abc import Sequence

import torch
from einops import rearrange
from torch import Generator, Tensor

from mechicl.errors import UserError
from mechicl.language import LanguageModel, Question, Script, answer
from mechicl.language.words import label_tokens, query_tokens
from mechicl.seeding import Stream, generator

PROMPTS, MAX_PROMPTS, MAX_EXAMPLES = 32, 10_000, 10_000


def prompt_generator(name: str, prompts: int, examples: int, seed: int) -> Generator:
    if not (1 <= prompts <= MAX_PROMPTS and 1 <= examples <= MAX_EXAMPLES):
        raise UserError(f"prompts and examples must each be from 1 to {MAX_PROMPTS:,}.")
    return generator(Stream.TEST, f"{name}{seed}")


def few_shot(
    model: LanguageModel, pairs: Sequence[tuple[str, str]], asked: Sequence[Sequence[str]]
) -> Script:
    """Todd et al.'s template. Each of `asked[k]` is scored as the answer after k examples."""
    tokens, questions = list(model.start), []
    for k, ((query, label), candidates) in enumerate(zip(pairs, asked, strict=True)):
        tokens += query_tokens(model, query, is_first=k == 0)
        questions += [Question(len(tokens), label_tokens(model, each)) for each in candidates]
        tokens += label_tokens(model, label)
    return Script(tokens, questions)


def answers(model: LanguageModel, scripts: Sequence[Script], lengths: int) -> Tensor:
    """[measure, prompt, context length, candidate], with the measures of `Answer`."""
    axes = "prompt (k candidate) measure -> measure prompt k candidate"
    return rearrange(torch.tensor(answer(model, scripts)), axes, k=lengths)
