"""How much does the model need each head?"""

import pandas as pd

from mechicl.evaluation import Test
from mechicl.hooks import PROMPTS, Ablator, Intervention, Mode, require_heads
from mechicl.model import Model
from mechicl.probes.attention.patterns import head_score
from mechicl.probes.causal.effects import measure_effects
from mechicl.tasks import Task
from mechicl.tasks.layouts import TokenKind


@head_score(needs=[require_heads])
def head_ablation(
    model: Model,
    *,
    mode: Mode = "mean",
    tokens: TokenKind = "all",
    prompts: int = PROMPTS,
    seed: int = 0,
    task: Task | None = None,
) -> pd.DataFrame:
    """The rise in error when each head alone is replaced."""
    heads = model.sites("head")
    interventions = [Intervention((head,), mode, tokens) for head in heads]
    effects = measure_effects(
        Ablator(model, seed=seed), interventions, Test("", task or model.task), prompts, seed
    )
    places = pd.DataFrame({"layer": [s.layer for s in heads], "head": [s.head for s in heads]})
    return places.join(effects.table().rename(columns={"increase": "score"}))
