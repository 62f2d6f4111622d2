"""How much does the model need each head?"""

import pandas as pd

from mechicl.evaluation import Test
from mechicl.hooks import PROMPTS, Ablator, Intervention, Mode, all_sites, require_heads
from mechicl.model import Transformer
from mechicl.model.tokens import TokenKind
from mechicl.probes.causal.effects import measure_effects
from mechicl.tasks import Task


def head_ablation(
    model: Transformer,
    *,
    mode: Mode = "mean",
    tokens: TokenKind = "all",
    prompts: int = PROMPTS,
    seed: int = 0,
    task: Task | None = None,
) -> pd.DataFrame:
    """The rise in error when each head alone is replaced."""
    require_heads(model)
    heads = all_sites(model, "head")
    interventions = [Intervention((head,), mode, tokens) for head in heads]
    effects = measure_effects(
        Ablator(model, seed=seed), interventions, Test("", task or model.task), prompts, seed
    )
    places = pd.DataFrame({"layer": [s.layer for s in heads], "head": [s.head for s in heads]})
    return places.join(effects.table().rename(columns={"increase": "score"}))
