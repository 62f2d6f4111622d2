"""Four tests of the claim that a model projects from nearby training sequences.

Each takes any scalar Predictor as its subject, so that a known algorithm can serve as a control.
"""

import pandas as pd
import torch
from torch import Tensor

from mechicl.errors import NotApplicable
from mechicl.evaluation.estimates import Estimate, RunningMean, mean_of
from mechicl.evaluation.intervals import POSITIVE
from mechicl.evaluation.predictors import estimator
from mechicl.hooks import PROMPTS, measurement
from mechicl.predictor import Predictor
from mechicl.probes.comparison import fitted_clip, guess, ranking, scalar_task
from mechicl.probes.projection import (
    DISTANCES,
    Distance,
    Projection,
    fit_projection,
    run_of,
    sequences_seen,
)
from mechicl.progress import Progress
from mechicl.seeding import Stream, generator
from mechicl.store import Run
from mechicl.tasks import FeatureLinear, Holed, Prompts, Task
from mechicl.tasks.regression.distributions import normal, uniform
from mechicl.tasks.regression.suites import widenings

FACTORS = (1, 3, 10)
# Two predictors disagree on a prompt if their mean squared difference is this share of y².
DISAGREEMENT = 0.01
FEWEST_PROMPTS = 10
_FIT_PROMPTS = 16
# Comparing points costs as many times more as a sequence has points.
_LARGEST_BANK = {"functions": 2**17, "points": 2**13}


def _bank_size(run: Run, distance: Distance, bank: int | None) -> int:
    return min(sequences_seen(run), _LARGEST_BANK[distance]) if bank is None else bank


@measurement
def projection_agreement(
    subject: Predictor,
    *,
    run: Run | str | None = None,
    bank: int | None = None,
    prompts: int = 128,
    seed: int = 0,
) -> pd.DataFrame:
    """Which rival the subject is closest to, where projection and least squares disagree.

    The gap is the mean squared difference over the later half of a prompt, relative to y² there.
    """
    source = run_of(subject, run)
    task = scalar_task(subject, source.spec.task)
    tasks = widenings(task, FACTORS)
    samples = [each.prompts(_FIT_PROMPTS, seed, Stream.REFERENCE) for each in tasks.values()]
    later, tables = slice(task.points // 2, None), []
    with Progress("Projecting", len(DISTANCES) + len(tasks)) as progress:
        fits = [
            fit_projection(subject, source, d, samples, _bank_size(source, d, bank))
            for d in progress.over(DISTANCES)
        ]
        rivals: dict[str, Predictor] = {
            n: estimator(n, task) for n in ("least-squares", "ridge", "nearest-neighbours")
        }
        rivals |= fitted_clip(subject, task, samples)
        rivals |= {projection.name: projection for projection, _ in fits}
        closest = min(fits, key=lambda fit: fit[1])[0].name
        for done, (name, each) in enumerate(tasks.items(), len(DISTANCES) + 1):
            gaps, count = RunningMean(), 0
            for block in each.blocks(prompts, seed):
                guesses = {key: guess(rival, block)[:, later] for key, rival in rivals.items()}
                own, power = (
                    guess(subject, block)[:, later],
                    block.ys[:, later].square().mean((1, 2)),
                )
                apart = (guesses[closest] - guesses["least-squares"]).square().mean(
                    1
                ) > DISAGREEMENT * power
                squares = torch.stack(
                    [(other - own).square().mean(1) / power for other in guesses.values()], 1
                )
                gaps.add(squares[apart])
                count += int(apart.sum())
            if count >= FEWEST_PROMPTS:
                tables.append(ranking(list(rivals), gaps.result()).assign(test=name, prompts=count))
            progress.update(done)
    if not tables:
        raise NotApplicable(
            "The projection and least squares disagree on too few prompts. Use more."
        )
    return pd.concat(tables, ignore_index=True)


def _ranks(values: Tensor) -> Tensor:
    return torch.tensor(pd.Series(values.numpy()).rank(pct=True).to_numpy())


def _correlation(first: Tensor, second: Tensor) -> Estimate:
    terms = torch.stack([first, second, first * second, first**2, second**2], dim=1)
    a, b, ab, aa, bb = mean_of(terms).draws.unbind(1)
    return Estimate((ab - a * b) / ((aa - a**2) * (bb - b**2)).sqrt())


@measurement
def nearest_sequences(
    subject: Predictor,
    *,
    run: Run | str | None = None,
    distance: Distance = "functions",
    bank: int | None = None,
    prompts: int = PROMPTS,
    seed: int = 0,
) -> pd.DataFrame:
    """The rank correlation of a prompt's error with its distance to the nearest training sequence.

    `correlation` is what remains once the labels' size and spread are regressed out of both.
    Any error that depends on the function can produce that, so `unseen_bank` repeats it with as
    many sequences that training never used. Only the `excess` is owed to the training sequences.
    """
    source = run_of(subject, run)
    task = scalar_task(subject, source.spec.task)
    if prompts < 50:
        raise NotApplicable("A partial correlation needs at least 50 prompts.")
    size, rows = _bank_size(source, distance, bank), []
    if size > sequences_seen(source):
        raise NotApplicable(f"bank is over the {sequences_seen(source):,} sequences of training.")
    banks = [Projection(source, distance, size, unseen=unseen) for unseen in (False, True)]
    for test, each in widenings(task, FACTORS[:2]).items():
        drawn = each.prompts(prompts, seed)
        labels = drawn.ys[..., 0].double()
        error = _ranks((guess(subject, drawn) - labels)[:, task.points // 2 :].square().mean(1))
        apart = [_ranks(bank.nearest(drawn.xs, drawn.ys)) for bank in banks]
        sizes = torch.stack(
            [_ranks(s) for s in (labels.norm(dim=1), labels.abs().amax(1), labels.std(1))], 1
        )
        controls = torch.cat([torch.ones_like(sizes[:, :1]), sizes, sizes**2, sizes**3], dim=1)
        both = torch.stack([error, *apart], dim=1)
        left = both - controls @ torch.linalg.lstsq(controls, both, driver="gelsd").solution
        seen, unseen = (_correlation(left[:, 0], left[:, index]) for index in (1, 2))
        rows.append(
            {"test": test}
            | seen.columns("correlation")
            | {"unseen_bank": float(unseen.draws[0])}
            | Estimate(seen.draws - unseen.draws).columns("excess", "excess_")
        )
    return pd.DataFrame(rows)


@measurement
def hole(
    subject: Predictor, *, task: Task | None = None, prompts: int = PROMPTS, seed: int = 0
) -> pd.DataFrame:
    """Whether functions inside a held-out ball are predicted as if they lay on its edge.

    A function is fitted to the later predictions. Its `pull` is 0 if it lies as far from the
    centre as the true one, and 1 if it lies on the edge. Any bias gives some pull, so `excess`
    subtracts the pull in the mirror-image ball, which training did cover.
    """
    task = scalar_task(subject, task)
    ball, function = task.coefficients, task.function
    if not (isinstance(ball, Holed) and isinstance(function, FeatureLinear)):
        raise NotApplicable("This test needs a run with held-out coefficients, such as lines-hole.")
    later, centre = slice(task.points // 2, None), torch.tensor(ball.centre)
    if task.points - later.start < len(centre):
        raise NotApplicable("This test needs at least twice as many points as coefficients.")
    rng, xs, rows = generator(Stream.TEST, f"hole{seed}"), task.prompts(prompts, seed).xs, []
    features = function.gain() * function.features(xs).double()

    def pull(depth: float, direction: Tensor, side: int) -> Tensor:
        ys = function.outputs(xs, {"w": side * (centre + depth * ball.radius * direction)})[
            ..., None
        ]
        predicted = guess(subject, Prompts(xs, ys, ys))[:, later, None]
        implied = torch.linalg.lstsq(features[:, later], predicted).solution[..., 0]
        return ((implied - side * centre).norm(dim=1) / ball.radius - depth) / (1 - depth)

    for depth in (0.0, 0.25, 0.5, 0.75):
        direction = torch.nn.functional.normalize(normal((prompts, len(centre)), rng), dim=1)
        inside = pull(depth, direction, 1)
        row = {"radius": depth} | mean_of(inside).columns("pull")
        if centre.norm() >= ball.radius:
            row |= mean_of(inside - pull(depth, direction, -1)).columns("excess", "excess_")
        else:  # a hole around the origin overlaps its mirror image, and has no control
            row |= dict.fromkeys(("excess", "excess_low", "excess_high"), torch.nan)
        rows.append(row)
    return pd.DataFrame(rows)


@measurement
def context_use(
    subject: Predictor, *, task: Task | None = None, prompts: int = PROMPTS, seed: int = 0
) -> pd.DataFrame:
    """How far the last prediction moves when its context is reordered, cut short or nudged.

    `change` is the mean squared move, relative to y². A nudge adds noise of a tenth of y's size.
    """
    task = scalar_task(subject, task)
    rng, count, tables = generator(Stream.RESAMPLE, seed), task.points - 1, []
    for test, each in widenings(task, FACTORS[:2]).items():
        drawn = each.prompts(prompts, seed)
        in_order, power = torch.arange(count).expand(prompts, -1), drawn.ys.square().mean()
        orders = {
            "shuffled": uniform((prompts, count), rng).argsort(1),
            "reversed": in_order.flip(1),
            "sorted": drawn.xs[:, :-1, 0].argsort(1),
        } | {f"only the last {n}": in_order[:, -n:] for n in (2, 3, 10) if n < count}
        variants = {name: _reordered(drawn, order) for name, order in orders.items()}
        noise = 0.1 * power.sqrt() * normal(drawn.ys.shape, rng)
        for name, start in (("first", 0), ("middle", count // 2 - 1), ("last", count - 3)):
            ys = drawn.ys.clone()
            ys[:, start : start + 3] += noise[:, :3]
            variants[f"{name} 3 labels nudged"] = Prompts(drawn.xs, ys, ys)
        last = torch.stack([guess(subject, one)[:, -1] for one in (drawn, *variants.values())], 1)
        # Both parts of the ratio vary with the prompts.
        squares = torch.cat([drawn.ys.square().mean(1), (last[:, 1:] - last[:, :1]).square()], 1)
        means = mean_of(squares).draws
        change = Estimate(means[:, 1:] / means[:, :1]).columns("change", within=POSITIVE)
        tables.append(pd.DataFrame({"test": test, "context": list(variants)} | change))
    return pd.concat(tables, ignore_index=True)


def _reordered(prompts: Prompts, order: Tensor) -> Prompts:
    with_query = torch.nn.functional.pad(order, (0, 1), value=prompts.xs.shape[1] - 1)[..., None]
    xs, ys = (values.take_along_dim(with_query, dim=1) for values in (prompts.xs, prompts.ys))
    return Prompts(xs, ys, ys)
