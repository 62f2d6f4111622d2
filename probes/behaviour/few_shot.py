"""Prompts of examples for a language model, and its answers after each."""

from collections.abc import Sequence

import torch
from torch import Generator, Tensor

from mechicl.errors import UserError
from mechicl.language import LanguageModel, Question, Script, answer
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
        tokens += (
            model.encode(f"\n\nQ: {query}\nA:", after="a") if k else model.encode(f"Q: {query}\nA:")
        )
        questions += [Question(len(tokens), model.encode(f" {c}", after="A:")) for c in candidates]
        tokens += model.encode(f" {label}", after="A:")
    return Script(tokens, questions)


def answers(model: LanguageModel, scripts: Sequence[Script], lengths: int) -> Tensor:
    """[measure, prompt, context length, candidate], with the measures of `Answer`."""
    return torch.tensor(answer(model, scripts)).unflatten(1, (lengths, -1)).movedim(-1, 0)
