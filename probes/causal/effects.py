"""The errors of many ablations of one model, on the same prompts."""

from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd
import torch
from torch import Tensor

from mechicl.evaluation import Test
from mechicl.evaluation.estimates import Estimate
from mechicl.evaluation.scoring import score, summarise
from mechicl.hooks import Ablator, Intervention
from mechicl.predictor import Inputs, Labels, at_each_query
from mechicl.tasks import Prompts


@dataclass(frozen=True)
class Effects:
    """Errors on the same prompts: of predicting 0, of the intact model, and of each ablation."""

    zero: Estimate
    intact: Estimate
    ablated: Estimate

    def table(self) -> pd.DataFrame:
        """`low` and `high` bound the increase, which is paired by prompt."""
        increase = Estimate(self.ablated.draws - self.intact.draws[:, None])
        levels = {"intact": float(self.intact.draws[0]), "zero_error": float(self.zero.draws[0])}
        return pd.DataFrame(
            {"error": self.ablated.draws[0].numpy()} | increase.columns("increase") | levels
        )


def measure_effects(
    ablator: Ablator, interventions: Sequence[Intervention], test: Test, prompts: int, seed: int
) -> Effects:
    everything = [Intervention(()), *interventions]

    def predict(xs: Inputs, ys: Labels) -> Tensor:
        return ablator.predict(everything, xs, ys)

    def panel(p: Prompts) -> Tensor:
        ablated = (
            predict(p.xs, p.ys)
            if p.queries is None
            else at_each_query(predict, p.xs, p.ys, p.queries)
        )
        return torch.cat([torch.zeros_like(ablated[:1]), ablated])

    errors = summarise(score(panel, test, prompts, seed), test)
    return Effects(errors[0], errors[1], errors[2:])
