"""Naim et al.'s boundary values: the largest label B that a model predicts, and its plateau α.

Prompts are scaled until their largest label is each of a range of sizes, and the point that has
it is made the query. That follows the paper, whose regimes depend on a prompt's largest value.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from mechicl.errors import UserError
from mechicl.evaluation.intervals import FEWEST_PROMPTS
from mechicl.evaluation.predictors import name_of
from mechicl.evaluation.scoring import predictions
from mechicl.language import LanguageModel
from mechicl.predictor import Inputs, Labels, Predictor
from mechicl.probes.behaviour.comparison import scalar_task
from mechicl.probes.sharing import once_a_page
from mechicl.progress import tracked
from mechicl.seeding import Stream, generator
from mechicl.table_text import cell_text
from mechicl.tasks import Prompts, Task

PROMPTS, MAX_PROMPTS = 64, 4096
REPLICATES = 500
SIDES = {"positive": 1, "negative": -1}
# In units of the labels' root mean square in training.
LEVELS = torch.logspace(-0.3, 3, 56, dtype=torch.float64)
# Median misses: from the label, to count as accurate; from B, to count as flat.
ACCURATE, FLAT = 0.1, 0.25
NO_BOUNDARY = "no boundary found"
UNDEFINED = f"{NO_BOUNDARY}: predictions never follow the label"
VERDICT_WORDS = {
    NO_BOUNDARY: "predictions keep growing, so no boundary is found",
    UNDEFINED: "predictions never follow the label, so no boundary is found",
}
# Following the label takes sizes within FLAT of it that span a factor of two, which is this many
# steps of LEVELS. No constant does. A language model is slow, and is tried only at such steps.
_DOUBLING = 5
LastPrediction = Callable[[Inputs, Labels, float], Tensor]


def signed(side: str, size: float) -> str:
    """A size as the label or prediction that has it on this side."""
    return ("+" if SIDES[side] > 0 else "−") + cell_text(size)


@dataclass(frozen=True)
class Response:
    """Predictions on one side, with their sign turned so that the label is positive."""

    side: str
    levels: Float[Tensor, " level"]
    predictions: Float[Tensor, "prompt level"]

    def verdict(self, medians: Float[Tensor, " level"]) -> str:
        stride = (len(LEVELS) - 1) // (len(self.levels) - 1)
        is_early = self.levels < self.levels[-1] / 10
        # A language model's medians are noisy, so a dip at the last size is no sign of a boundary.
        reached = medians[-1].abs() if stride == 1 else medians[~is_early].abs().max()
        if reached > 2 * medians[is_early].abs().max():
            return NO_BOUNDARY
        follows = ((medians / self.levels - 1).abs() <= FLAT).sum() > _DOUBLING // stride
        return "boundary" if follows else UNDEFINED

    def limits(self, rows: Tensor | slice = slice(None)) -> Float[Tensor, " 2"]:
        """B and α, which are NaN without a boundary. α is infinite if the plateau never ends."""
        chosen = self.predictions[rows]
        medians = chosen.median(0).values
        bound, peak = medians.max(0)
        if self.verdict(medians) != "boundary":
            return torch.full((2,), torch.nan, dtype=torch.float64)
        off = (chosen - bound).abs().median(0).values > FLAT * bound
        off[: peak + 1] = False
        return torch.stack([bound, (self.levels.where(off, torch.inf).min() - bound).clamp(min=0)])

    def row(self, seed: int) -> dict[str, object]:
        verdict, point = self.verdict(self.predictions.median(0).values), self.limits()
        low, high = self._intervals(seed) if verdict == "boundary" else (point, point)
        row: dict[str, object] = {"side": self.side, "verdict": verdict}
        for index, name in enumerate(("B", "alpha")):
            values = {name: point, f"{name}_low": low, f"{name}_high": high}
            row |= {key: float(each[index]) for key, each in values.items()}
        return row

    def _intervals(self, seed: int) -> Float[Tensor, "2 2"]:
        """The low ends for B and α, and then the high ends, by a bootstrap over prompts."""
        count, rng = len(self.predictions), generator(Stream.RESAMPLE, seed)
        if count < FEWEST_PROMPTS:  # resampling so few would give a width near 0
            return torch.tensor([[0, 0], [torch.inf, torch.inf]])
        resamples = torch.randint(count, (REPLICATES, count), generator=rng)
        draws = torch.stack([self.limits(rows) for rows in resamples])
        # α may be infinite, so its interval cannot be interpolated.
        return draws.nanquantile(draws.new_tensor([0.025, 0.975]), 0, interpolation="nearest")

    def table(self) -> pd.DataFrame:
        sign, (bound, alpha) = SIDES[self.side], self.limits()
        quartiles = (sign * self.predictions).quantile(self.levels.new_tensor([0.25, 0.75]), 0)
        # The same median as B is read from, so that the curve never passes B.
        (low, high), median = quartiles, sign * self.predictions.median(0).values
        miss = (self.predictions / self.levels - 1).abs().median(0).values
        regime = pd.Series("inaccurate", index=range(len(miss)))
        regime[(self.levels >= (1 - FLAT) * bound).numpy()] = "flat"
        regime[(self.levels >= bound + alpha).numpy()] = "chaotic"
        regime[(miss <= ACCURATE).numpy()] = "accurate"
        columns = {"label": sign * self.levels, "prediction": median, "low": low, "high": high}
        table = pd.DataFrame({"side": self.side} | {k: v.numpy() for k, v in columns.items()})
        return table.assign(regime=regime, B=float(bound), alpha=float(alpha))


def responses_of(
    last: LastPrediction, task: Task, prompts: int, seed: int, levels: Tensor = LEVELS
) -> Iterator[Response]:
    if prompts > MAX_PROMPTS:
        raise UserError(f"Boundary probes take at most {MAX_PROMPTS} prompts for each label size.")
    drawn = task.prompts(prompts, seed)
    query = drawn.ys.abs().argmax(1, keepdim=True)
    order = (torch.arange(task.points)[None, :, None] == query).byte().argsort(dim=1, stable=True)
    xs, ys = (values.take_along_dim(order, dim=1) for values in (drawn.xs, drawn.ys))
    size = float(task.prompts(1024, stream=Stream.REFERENCE).ys.square().mean().sqrt())
    for side, sign in SIDES.items():
        typical = sign * size * ys / ys[:, -1:]
        predicted = torch.stack(
            [last(xs, typical, level) for level in tracked("Sizes", levels.tolist())], dim=1
        )
        if not predicted.isfinite().all():
            raise UserError("The model overflows on large labels, so it has no boundary to read.")
        yield Response(side, size * levels, sign * predicted.cpu().double())


def responses_for(subject: Predictor, task: Task | None, prompts: int, seed: int) -> list[Response]:
    levels = LEVELS[::_DOUBLING] if isinstance(subject, LanguageModel) else LEVELS

    def respond() -> list[Response]:
        last = partial(_last_prediction, name_of(subject), subject)
        return list(responses_of(last, scalar_task(subject, task), prompts, seed, levels))

    return once_a_page(subject, ("responses", task, prompts, seed), respond)


def _last_prediction(
    name: str, subject: Predictor, xs: Inputs, ys: Labels, factor: float
) -> Tensor:
    if isinstance(subject, LanguageModel):
        return subject.answers(xs, factor * ys, only_last=True)[:, 0, 0].nan_to_num(0.0)
    return predictions(name, subject, Prompts(xs, factor * ys, factor * ys))[:, -1, 0]
