"""A language model's answers at every context length, against one `generate` for each."""

from collections.abc import Iterator
from math import nan
from pathlib import Path

import torch
from torch import Tensor

from benchmarks.timing import Row, seconds
from mechicl import LanguageModel
from mechicl.language.numbers import ANSWER_TOKENS
from mechicl.tasks import Task


def one_generate_each(model: LanguageModel, xs: Tensor, ys: Tensor) -> Tensor:
    """The usual loop, on one prompt of one dimension. It stops at the end of each answer's line."""
    tokenizer, context, answers = model.tokenizer, "", []
    newlines = [token for word, token in tokenizer.get_vocab().items() if "Ċ" in word]
    for x, y in zip(xs[:, 0].tolist(), ys[:, 0].tolist(), strict=True):
        context += f"Feature 0: {x:z.2f}\nOutput:"
        tokens = torch.tensor([model.start + tokenizer.encode(context)])
        output = model.network.generate(
            tokens,
            attention_mask=torch.ones_like(tokens),
            max_new_tokens=ANSWER_TOKENS,
            do_sample=False,
            eos_token_id=newlines,
            pad_token_id=tokenizer.eos_token_id,
        )
        try:
            answers.append(float(tokenizer.decode(output[0, tokens.shape[1] :])))
        except ValueError:
            answers.append(nan)
        context += f" {y:z.2f}\n\n"
    return torch.tensor(answers, dtype=torch.float64)


def regression(_: Path) -> Iterator[Row]:
    model, prompt = LanguageModel("hf:openai-community/gpt2"), Task().prompts(1)
    model.answers(prompt.xs[:, :2], prompt.ys[:, :2])  # warm up
    found = []
    ours = seconds(lambda: found.append(model.answers(prompt.xs, prompt.ys)[0, :, 0]))
    peer = seconds(lambda: found.append(one_generate_each(model, prompt.xs[0], prompt.ys[0])))
    torch.testing.assert_close(*found, rtol=0, atol=0, equal_nan=True)
    yield Row("lines as text, a prompt of 41 points", ours, peer, "5x", "GPT-2; the same answers")
