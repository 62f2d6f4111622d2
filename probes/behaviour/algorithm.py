"""Which classical estimator does the model behave like?"""

from collections.abc import Iterator, Sequence

import pandas as pd
import torch
from einops import rearrange
from torch import Generator

from mechicl.evaluation import Test
from mechicl.evaluation.estimates import Estimate, RunningMean
from mechicl.evaluation.predictors import PredictorLike, fair_test, name_of
from mechicl.evaluation.suites import build_tests, key_tests
from mechicl.hooks import measurement
from mechicl.language import LanguageModel
from mechicl.predictor import Inputs, Labels, Predictor
from mechicl.probes.behaviour.comparison import (
    FAR,
    PROMPTS,
    RANKING_COLUMNS,
    RANKING_READING,
    candidate_lines,
    fitted_clip,
    fitted_step,
    guess,
    open_rivals,
    ranking,
    rankings,
    regression_task,
    relative_gap,
)
from mechicl.probes.behaviour.on_text import predictor_probe
from mechicl.probes.wording import Wording, listed
from mechicl.progress import Progress
from mechicl.seeding import Stream, generator
from mechicl.table_text import cell_text
from mechicl.tasks import Prompts, Task
from mechicl.tasks.draws import normal
from mechicl.tasks.regression.baselines import class_estimators

# A nudge to the labels, relative to their size: well above float32's rounding, and still small.
NUDGE = 0.02
# A language model's answer moves in jumps, which a nudge as small as that would seldom cause.
TEXT_NUDGE = 0.1
# An answer moves by less than the nudge, and is rounded too, so a nudge spans several steps.
_FEWEST_STEPS = 5
# How many prompts of each size fit the one bound of clipped least squares.
_FIT, _TEXT_FIT = 64, 4
_RELATIVE_GAPS = (0.0, 2.0)
_GENERIC = (
    *("least-squares", "ridge:penalty=0.01", "ridge:penalty=0.1", "ridge", "ridge:penalty=10"),
    *("averaging", "nearest-neighbours:k=1", "nearest-neighbours", "zero"),
    *("kernel-smoothing:bandwidth=0.3", "kernel-smoothing"),
    *("steepest-descent:steps=1", "steepest-descent:steps=3", "newton:steps=3", "newton"),
)


def _nudged(subject: Predictor, block: Prompts, rng: Generator) -> tuple[Inputs, Labels, Labels]:
    """The inputs and labels that every predictor gets, and a nudge of the labels.

    A language model reads rounded numbers, so its rivals get those too, and the nudge is a whole
    number of the last decimal's steps.
    """
    size, signs = block.ys.square().mean(1, keepdim=True).sqrt(), normal(block.ys.shape, rng).sign()
    if not isinstance(subject, LanguageModel):
        return block.xs, block.ys, NUDGE * size * signs
    xs, ys, nudge = (
        values.round(decimals=subject.decimals)
        for values in (block.xs, block.ys, TEXT_NUDGE * size)
    )
    return xs, ys, nudge.clamp(min=_FEWEST_STEPS * 10.0**-subject.decimals) * signs


def _gaps(
    subject: Predictor, rivals: list[Predictor], test: Test, prompts: int, seed: int
) -> Estimate:
    rng, gaps = generator(Stream.RESAMPLE, seed), RunningMean()
    test = fair_test(test, {name_of(subject): subject})
    first_prediction = test.first if test.only_last else 1
    for block in test.blocks(prompts, seed):
        xs, ys, nudge = _nudged(subject, block, rng)
        ys = torch.cat([ys, ys + nudge, ys - nudge])
        stacked = Prompts(xs.repeat(3, 1, 1), ys, ys)
        guesses = torch.stack([guess(each, stacked) for each in (subject, *rivals)])
        plain, up, down = rearrange(
            guesses, "predictor (labels batch) point -> labels predictor batch point", labels=3
        )
        # With few examples, least squares' sensitivity is unbounded and would swamp the rest.
        measures = plain[..., first_prediction:], (up - down)[..., test.first :]
        gaps.add(torch.stack([relative_gap(m[1:], m[0]).T for m in measures], dim=-1))
    return gaps.result()


def nearest_in_predictions(rows: pd.DataFrame) -> pd.Series:
    """Of one test's rows. One that is close in both gaps wins a tie in predictions."""
    best = rows.iloc[0]
    if best["gap"] <= FAR and best["tied_in_predictions"]:
        return best
    return rows.loc[rows["prediction_rank"].idxmin()]


def resemblance(rows: pd.DataFrame) -> str:
    """What one test's rows say, with no numbers. It continues a sentence."""
    best, closest = nearest_in_predictions(rows), rows.iloc[0]
    if best["prediction_gap"] > FAR:
        return f"its predictions are close to no estimator's. The least far is {best['candidate']}."
    alike = rows["tied_in_predictions"].sum() - 1
    doubt = f" (tied with {alike} more)" if alike else ""
    said = f"its predictions are nearest to those of {best['candidate']}{doubt}."
    if best["sensitivity_gap"] <= FAR:
        return f"{said} When the context's labels are nudged, the two also move alike."
    said += (
        " Yet it depends on its context in another way. When the context's labels are nudged, its "
        "predictions do not move as that estimator's do: the two differ in sensitivity."
    )
    if closest["sensitivity_gap"] <= FAR:
        said += f" In that it is more like {closest['candidate']}."
    if closest["gap"] > FAR:
        return f"none of the estimators matches the model. Among them, {said}"
    return said


def algorithm_findings(table: pd.DataFrame) -> Iterator[str]:
    for test, rows in table.groupby("test", sort=False):
        best, closest = nearest_in_predictions(rows), rows.iloc[0]
        finding = (
            f"On “{test}”, {resemblance(rows)} The gaps to {best['candidate']} are "
            f"{cell_text(best['prediction_gap'])} in predictions and "
            f"{cell_text(best['sensitivity_gap'])} in sensitivity."
        )
        tied = rows.loc[rows["tied"], "candidate"].tolist()
        if closest["gap"] <= FAR and tied != [best["candidate"]]:
            finding += f" Counting both, the closest {'are' if tied[1:] else 'is'} {listed(tied)}."
        yield finding


_WORDING = Wording(
    "Which classical estimator does the model behave like?",
    "The gap is 0 between equal predictors, and about 1 between unrelated ones. It is the mean of "
    "two gaps: one between the predictions, and one in sensitivity, which is how the predictions "
    f"move when the labels are nudged. {RANKING_READING}",
    RANKING_COLUMNS
    | {"prediction_gap": "gap in predictions", "sensitivity_gap": "gap in sensitivity"},
)


@predictor_probe(
    draw=rankings,
    lines=candidate_lines,
    findings=algorithm_findings,
    companions=["algorithm-steps", "class-preference"],
    wording=_WORDING,
)
@measurement
def algorithm(
    subject: Predictor,
    *,
    candidates: Sequence[PredictorLike] = (),
    task: Task | None = None,
    prompts: int = PROMPTS,
    seed: int = 0,
) -> pd.DataFrame:
    """Find the classical estimator that the model behaves most like.

    Returns a row for each `test` and `candidate`, the closest first. The `gap` is 0 for equal
    behaviour and about 1 for unrelated, and over 0.2 is not close. It is the mean of a gap in
    predictions and one in sensitivity, which is the response to a random nudge of all labels.
    `tied` marks those that may be the closest. `candidates` adds predictors of your own.
    """
    task = regression_task(subject, task)
    names = dict.fromkeys([*_GENERIC, *task.baselines(), *class_estimators(task.base_function)])
    rivals = open_rivals([*names, *candidates], task)
    count = _TEXT_FIT if isinstance(subject, LanguageModel) else _FIT
    samples = [task.widened(factor).prompts(count, seed, Stream.REFERENCE) for factor in (1, 3, 10)]
    rivals |= fitted_clip(subject, task, samples) | fitted_step(subject, task, samples[0])
    other_class = "linear" if task.base_function.kind == "quadratic" else "quadratic"
    tests = key_tests(task) + build_tests([other_class], task)
    tables = []
    with Progress("Comparing", len(tests)) as progress:
        for test in progress.over(tests):
            gaps = _gaps(subject, list(rivals.values()), test, prompts, seed).draws
            alone = ranking(list(rivals), Estimate(gaps[..., 0]), _RELATIVE_GAPS).sort_index()
            parts = {
                "prediction_gap": gaps[0, :, 0].numpy(),
                "sensitivity_gap": gaps[0, :, 1].numpy(),
                "prediction_rank": alone["rank"],
                "tied_in_predictions": alone["tied"],
            }
            tables.append(
                ranking(list(rivals), Estimate(gaps.mean(-1)), _RELATIVE_GAPS, **parts).assign(
                    test=test.name
                )
            )
    return pd.concat(tables, ignore_index=True)
