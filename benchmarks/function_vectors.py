"""Every head's causal effect on GPT-2, against one `transformers` pass for each head and prompt."""

from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM

from benchmarks.timing import Row, seconds
from mechicl import LanguageModel
from mechicl.probes.steering.function_heads import head_effects
from mechicl.probes.steering.questions import TextQuestion
from mechicl.probes.steering.trials import make_trials

NAME, PROMPTS = "openai-community/gpt2", 25
# The peer runs these heads on every prompt. A pass costs the same whichever head it edits.
SAMPLED_HEADS = [(0, 1), (8, 11), (9, 8)]


class Peer:
    def __init__(self) -> None:
        self.network = AutoModelForCausalLM.from_pretrained(NAME)
        self.outputs = [block.attn.c_proj for block in self.network.transformer.h]

    def probability(self, question: TextQuestion) -> float:
        tokens = torch.tensor([question.tokens])
        logits = self.network(tokens, use_cache=False, logits_to_keep=1).logits
        return float(logits[0, -1].softmax(-1)[question.answer])

    def means(self, donors: list[TextQuestion]) -> Tensor:
        seen: list[Tensor] = []
        hooks = [
            part.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0][0, -1]))
            for part in self.outputs
        ]
        for question in donors:
            self.probability(question)
        for hook in hooks:
            hook.remove()
        return torch.stack(seen).view(len(donors), 12, 12, 64).mean(0)

    def patched(self, question: TextQuestion, layer: int, head: int, mean: Tensor) -> float:
        def patch(_: nn.Module, inputs: tuple[Tensor]) -> None:
            inputs[0][0, -1].view(12, 64)[head] = mean

        with self.outputs[layer].register_forward_pre_hook(patch):
            return self.probability(question)


@torch.no_grad()
def function_vectors(_: Path) -> Iterator[Row]:
    model, peer, found = LanguageModel(f"hf:{NAME}"), Peer(), {}
    heads = model.sites("head")
    trials = make_trials(model, "antonyms", None, None, PROMPTS, None, 0, None)
    drawn = list(trials.for_choosing())
    questions = [trial.shuffled for trial in drawn]
    questions[0].scores([{}, {}])  # warm up

    def prepare() -> None:
        found["means"] = peer.means(drawn[0].own.shown)
        found["before"] = sum(map(peer.probability, questions))

    def patch_sample() -> None:
        for place in SAMPLED_HEADS:
            after = sum(peer.patched(each, *place, found["means"][place]) for each in questions)
            found[place] = (after - found["before"]) / PROMPTS

    ours = seconds(lambda: found.update(table=head_effects(heads, trials)))
    theirs = seconds(prepare) + seconds(patch_sample) * len(heads) / len(SAMPLED_HEADS)
    scores = found["table"].set_index(["layer", "head"])["score"]
    for place in SAMPLED_HEADS:
        torch.testing.assert_close(float(scores[place]), found[place], rtol=1e-2, atol=1e-6)
    work = f"{len(heads)} heads' effects on {PROMPTS} ten-shot prompts"
    yield Row(work, ours, theirs, "20x", "GPT-2; peer sampled")
