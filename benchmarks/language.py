"""The language-model experiments, against one `transformers` call for each prompt and length."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from unittest import mock

import torch

from benchmarks.timing import Row, command, seconds
from mechicl import LanguageModel, probes
from mechicl.language import Script, answer

NAME, PROMPTS = "hf:openai-community/gpt2", 2
# The loop is timed on every fifth length, from the third, which has the same mean length.
_EVERY = 5


@torch.no_grad()
def plain_loop(model: LanguageModel, scripts: Sequence[Script]) -> None:
    for script in scripts:
        lengths = sorted({question.prefix for question in script.questions})[_EVERY // 2 :: _EVERY]
        # Candidates of one token share a pass, as they would in anyone's loop.
        passes = {
            (*script.tokens[: q.prefix], *q.tokens[:-1])
            for q in script.questions
            if q.prefix in lengths
        }
        for tokens in passes:
            model.network(torch.tensor([tokens])).logits[0, -1].log_softmax(-1)


def compare(model: LanguageModel, name: str, **options: object) -> Row:
    with mock.patch("mechicl.probes.behaviour.few_shot.answer", wraps=answer) as asked:
        ours = seconds(lambda: probes.probe(name, model, prompts=PROMPTS, **options))
    scripts = [script for call in asked.call_args_list for script in call.args[1]]
    peer = _EVERY * seconds(lambda: plain_loop(model, scripts))
    flags = [f"--set={key}={value}" for key, value in options.items()]
    shell, _ = command("probe", name, NAME, "--prompts", PROMPTS, *flags)
    work = f"{name}, {options['examples']} examples"
    return Row(work, ours, peer, "5x", "GPT-2; peer sampled", shell)


def language(_: Path) -> Iterator[Row]:
    model = LanguageModel(NAME)
    probes.probe("reversed-labels", model, prompts=2, examples=1)  # warm up
    yield compare(model, "reversed-labels", examples=19, words="antonyms")
    yield compare(model, "synthetic-words", examples=49)
    yield compare(model, "ambiguous-sentences", examples=14)
