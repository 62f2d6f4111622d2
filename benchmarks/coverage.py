"""How often the 95% intervals cover the truth, and how wide they are beside a plain bootstrap's.

The truth of a case is its value on a large pool of prompts, from which samples are drawn again.
"""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

import mechicl
from benchmarks.timing import Row
from mechicl import probes
from mechicl.evaluation import Test
from mechicl.evaluation.estimates import Estimate, mean_of
from mechicl.evaluation.intervals import ANY, POSITIVE, SHARE, Range, median_interval
from mechicl.evaluation.predictors import estimator
from mechicl.evaluation.scoring import ERROR, measures_by_prompt, panel_of
from mechicl.predictor import Predictor
from mechicl.tasks import Task, later_half, named_task

POOL, SAMPLES, SIZES = 100_000, 400, (16, 64, 256, 1280, 10_240)
# The intervals' constants were chosen on the prompts of another seed.
SEED = 101


def _errors(predictor: Predictor, task: Task) -> Tensor:
    """As [prompt, context length]."""
    batches = measures_by_prompt(panel_of({"": predictor}), Test("", task), POOL, SEED)
    return torch.cat([each[ERROR][:, 0] for each in batches])


def _later(errors: Tensor) -> Tensor:
    return errors[:, later_half(errors.shape[1])].mean(1, keepdim=True)


def _attention_to_the_last_label(model: mechicl.Transformer) -> Tensor:
    shares = []
    for block in model.task.blocks(POOL, SEED):
        tokens = model.to_tokens(block.xs, block.ys)
        _, cache = model.run_with_cache(tokens, names_filter="blocks.1.attn.hook_pattern")
        shares.append(cache["pattern", 1][:, 3, -2, -3])
    return torch.cat(shares)[:, None].double()


@torch.no_grad()
def cases() -> Iterator[tuple[str, Tensor, Range]]:
    """A name, a pool as [prompt, part], and its range. With two parts, the value is their ratio."""
    lines, retrieval = mechicl.load("lines"), mechicl.load("retrieval")
    noisy, cubic = named_task("noisy", dim=20), named_task("cubic", points=21)
    own, zero = (_errors(each, lines.task) for each in (lines, estimator("zero", lines.task)))
    yield "predicting 0 on lines", _later(zero), POSITIVE
    yield "`lines`", _later(own), POSITIVE
    yield "`lines` at k = 10", own[:, 10:11], POSITIVE
    yield "`lines`, error rate", torch.cat([_later(own), _later(zero)], 1), POSITIVE
    for factor in (3, 10):
        shifted = _errors(lines, lines.task.widened(factor))
        yield f"`lines`, coefficients x {factor}", _later(shifted), POSITIVE
    without = _errors(probes.ablate(lines, "L1H1"), lines.task)
    yield "`lines`, rise without L1H1", _later(without - own), ANY
    yield "`retrieval`", _later(_errors(retrieval, retrieval.task)), POSITIVE
    yield "`retrieval`, one attention weight", _attention_to_the_last_label(retrieval), SHARE
    for name, task in (("least-squares", cubic), ("ridge", noisy), ("least-squares", noisy)):
        errors = _later(_errors(estimator(name, task), task))
        yield f"{name} on {task.describe()}", errors, POSITIVE


def _value(means: Tensor) -> Tensor:
    return means[..., 0] / means[..., 1] if means.shape[-1] == 2 else means[..., 0]


def _plain_width(samples: Tensor, rng: torch.Generator) -> np.ndarray:
    weights = samples.new_empty(500, len(samples)).exponential_(generator=rng)
    means = torch.tensordot(weights / weights.sum(1, keepdim=True), samples, dims=1)
    return np.diff(np.quantile(_value(means).numpy(), [0.025, 0.975], axis=0), axis=0)[0]


def _measured(pool: Tensor, within: Range, size: int) -> str:
    rng = torch.Generator().manual_seed(size)
    samples = pool[torch.randint(len(pool), (size, SAMPLES), generator=rng)]
    truth = float(_value(pool.mean(0)))
    _, low, high = Estimate(_value(mean_of(samples).draws)).columns("mean", within=within).values()
    _, median_low, median_high = median_interval(samples[..., 0], within)
    median = pool[:, 0].median()
    return (
        f"{size:,}: {np.mean((low <= truth) & (truth <= high)):.0%}, "
        f"{np.median((high - low) / _plain_width(samples, rng)):.2f}x, "
        f"median {((median_low <= median) & (median <= median_high)).double().mean():.0%}"
    )


def coverage(_: Path) -> Iterator[Row]:
    """By number of prompts: the coverage and typical width for the mean, then for the median."""
    for name, pool, within in cases():
        yield Row(name, target="90%", note="; ".join(map(partial(_measured, pool, within), SIZES)))
