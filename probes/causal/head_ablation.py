"""How much does the model need each head?"""

from pathlib import Path
from typing import Any

import pandas as pd

from mechicl.errors import NotApplicable
from mechicl.evaluation import Test
from mechicl.hooks import PROMPTS, Ablator, Intervention, Mode, require_heads
from mechicl.language import LanguageModel
from mechicl.language.words import EXAMPLES
from mechicl.model import Model
from mechicl.probes.attention.patterns import head_score
from mechicl.probes.causal.effects import measure_effects
from mechicl.probes.causal.word_effects import WORD_PROMPTS, WORDS, measure_word_effects
from mechicl.tasks import Task
from mechicl.tasks.layouts import TokenKind


@head_score(needs=[require_heads])
def head_ablation(
    model: Model | LanguageModel,
    *,
    mode: Mode = "mean",
    tokens: TokenKind = "all",
    words: str | Path | None = None,
    examples: int | None = None,
    prompts: int | None = None,
    seed: int = 0,
    task: Task | None = None,
) -> pd.DataFrame:
    """The rise in error when each head alone is replaced.

    A language model's error is the cross-entropy of the answer's first token, on a word list.
    """
    heads = model.sites("head")
    interventions = [Intervention((head,), mode, tokens) for head in heads]
    if isinstance(model, LanguageModel):
        if task:
            raise NotApplicable(f"{model.name} is ablated on a word list, which words= names.")
        used: dict[str, Any] = {
            "words": WORDS if words is None else words,
            "examples": EXAMPLES if examples is None else examples,
            "prompts": WORD_PROMPTS if prompts is None else prompts,
        }
        effects = measure_word_effects(model, interventions, **used, seed=seed)
    else:
        if words is not None or examples is not None:
            raise NotApplicable(f"words and examples are for language models, unlike {model.name}.")
        used = {"prompts": PROMPTS if prompts is None else prompts}
        test = Test("", task or model.task)
        effects = measure_effects(Ablator(model, seed=seed), interventions, test, **used, seed=seed)
    places = pd.DataFrame({"layer": [s.layer for s in heads], "head": [s.head for s in heads]})
    table = places.join(effects.table().rename(columns={"increase": "score"}))
    table.attrs |= used
    return table
