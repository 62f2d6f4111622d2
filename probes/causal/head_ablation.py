"""How much does the model need each head?"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pandas as pd

from mechicl.errors import NotApplicable
from mechicl.evaluation import Test
from mechicl.hooks import PROMPTS, Ablator, Intervention, Mode, require_heads
from mechicl.language import LanguageModel
from mechicl.language.words import EXAMPLES
from mechicl.model import Model
from mechicl.probes.attention.head_scores import by_score, head_score, scored
from mechicl.probes.causal.effects import has_learnt, measure_effects
from mechicl.probes.causal.word_effects import (
    WITHOUT_EXAMPLES,
    WORD_PROMPTS,
    WORDS,
    measure_word_effects,
)
from mechicl.probes.wording import too_few
from mechicl.table_text import cell_text as number
from mechicl.tasks import Task
from mechicl.tasks.layouts import TokenKind

# A head matters if its loss costs this share of the model's gain, or doubles the error.
_MATERIAL = 0.05


def _gain(table: pd.DataFrame) -> float:
    return abs(table["zero_error"].iloc[0] - table["intact"].iloc[0])


def _findings(table: pd.DataFrame) -> Iterator[str]:
    heads = by_score(table)
    intact, trivial = heads.iloc[0][["intact", "zero_error"]]
    levels = f"The error is {number(intact)} with every head, and {number(trivial)} for "
    levels += f"{table.attrs['trivial_name']}."
    if not has_learnt(intact, trivial):
        yield f"This test cannot tell which heads matter: the model has no gain to lose. {levels}"
        return
    large = heads[heads["score"] >= min(_MATERIAL * _gain(table), intact)]
    needed, unsettled = large[large["low"] > 0], large[large["low"] <= 0]
    if len(needed):
        yield f"The error rises most without {scored(needed)}."
    if len(unsettled):
        yield too_few(f"the error rises without {scored(unsettled)}")
    if large.empty:
        yield "No single head is shown to be needed, but heads may stand in for each other."
    yield levels


@head_score(
    "How much does the model need each head?",
    "cost of ablation",
    "Its cost is how far the error rises when that head alone is ablated. The darkest colour is "
    "the loss of all that the model gains over the trivial predictor, or the largest rise if that "
    "is more.",
    _findings,
    reach=_gain,
    needs=[require_heads],
)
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
    """Measure how much the model needs each head.

    Returns a row for each `layer` and `head`. Its `score` is the rise in error when that head alone
    is replaced, in the way that `mode` names and at those `tokens`. Read it against the gap from
    `intact` to `zero_error`, the trivial predictor's. Heads that stand in for each other can each
    score near 0. A language model's error is the cross-entropy of the answer's first token, on a
    list of `words`.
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
        trivial_name = WITHOUT_EXAMPLES
    else:
        if words is not None or examples is not None:
            raise NotApplicable(f"words and examples are for language models, unlike {model.name}.")
        used = {"prompts": PROMPTS if prompts is None else prompts}
        test = Test("", task or model.task)
        effects = measure_effects(Ablator(model, seed=seed), interventions, test, **used, seed=seed)
        trivial_name = test.task.objective.trivial_name
    places = pd.DataFrame({"layer": [s.layer for s in heads], "head": [s.head for s in heads]})
    table = places.join(effects.table().rename(columns={"increase": "score"}))
    table.attrs |= used | {"trivial_name": trivial_name}
    return table
