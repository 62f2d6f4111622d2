"""95% intervals that stay honest when a few prompts carry the mean.

A sample that has missed its rare, huge errors looks settled, so no resampling of it can cover the
truth. Here each end also allows for a Pareto tail, fitted to the most extreme values. Where that
tail may have no mean, the end is left open. `python -m benchmarks coverage` measures the result.
"""

from math import inf, isfinite, log, log1p, sqrt
from statistics import NormalDist
from typing import TypeAlias

import scipy  # it loads scipy.special, which is slow, only on first use
import torch
from jaxtyping import Float
from torch import Tensor

Range: TypeAlias = tuple[float, float]
Cells: TypeAlias = Float[Tensor, " cell"]
Sample: TypeAlias = Float[Tensor, "prompt cell"]

ANY: Range = (-inf, inf)
POSITIVE: Range = (0.0, inf)
SHARE: Range = (0.0, 1.0)
# Fewer prompts than this say nothing about a tail, so their intervals are the whole range.
FEWEST_PROMPTS = 8
_MISS = 0.025
_Z = NormalDist().inv_cdf(1 - _MISS)
# Chosen by simulation, as the narrowest that covered 90% on models, estimators and ablations.
_TAIL_SIZE, _CAUTION = 1.4, 1.25
# A tail is trusted to be light up to this share of an exponential's, or less if few values show it.
_LIGHT, _LIGHT_IF_FEW = 0.75, 0.4


def mean_interval(mean: Cells, sample: Sample, within: Range = ANY) -> tuple[Cells, Cells]:
    """The low and high end of each mean's 95% interval.

    `sample` needs to be right only up to a shift. `within` is where its values can lie.
    """
    count, (lowest, highest) = len(sample), within
    if count < FEWEST_PROMPTS:
        return 0 * mean + lowest, 0 * mean + highest
    centred = sample - sample.mean(0)
    error = _standard_error(centred)
    size = max(2, int(min(_TAIL_SIZE * sqrt(count), count / 4)))
    is_bounded, reaches = isfinite(lowest) and isfinite(highest), []
    for toward, room in ((-centred, mean - lowest), (centred, highest - mean)):
        # Raising the values at the far end can only raise the mean, so their spread need not
        # widen this end.
        raised = toward.maximum(toward.kthvalue(size + 1, dim=0).values)
        seen = _reach(toward).minimum(raised.mean(0) + _reach(raised - raised.mean(0)))
        # A tail's sizes are measured from low in the sample, but clear of any other long tail.
        sizes = toward - toward.kthvalue(1 if is_bounded else count // 4, dim=0).values
        unseen = _tail_allowance(sizes, size, _LIGHT if count >= 100 else _LIGHT_IF_FEW)
        if size >= 40:  # enough to see whether the far end of the tail is heavier than the rest
            unseen = unseen.maximum(_tail_allowance(sizes, size // 4, _LIGHT_IF_FEW))
        # By the rule of three, values beyond those seen make up at most 3 / count of the rest.
        unseen = unseen.minimum(room * 3 / count)
        # Differences between equal numbers can have any shape, and mean nothing.
        reaches.append(torch.hypot(seen, unseen.where(error > 1e-10 * mean.abs(), 0)))
    low, high = mean - reaches[0], mean + reaches[1]
    if is_bounded:
        width = highest - lowest
        least, most = _share_interval((mean - lowest) / width, error / width, count)
        low, high = low.minimum(lowest + width * least), high.maximum(lowest + width * most)
    return low.clamp(min=lowest).minimum(mean), high.clamp(max=highest).maximum(mean)


def _standard_error(centred: Sample) -> Cells:
    """Stretched by Student's factor, so that it can stand beside a normal quantile."""
    count = len(centred)
    student = float(scipy.special.stdtrit(count - 1, 1 - _MISS)) / _Z
    return student * (centred.square().mean(0) / (count - 1)).sqrt()


def _reach(centred: Sample) -> Cells:
    """How far the mean's interval reaches upward, going by the values that were seen.

    Their Bayesian bootstrap is nearly a gamma distribution, and this is Wilson and Hilferty's
    approximation to its quantile. Skew never shortens it: an outlier on one side is no evidence
    that the other side has none.
    """
    squares = centred.square()
    skew = (squares * centred).sum(0) / squares.sum(0) ** 1.5
    skew = skew.nan_to_num(0.0, 0.0, 0.0).clamp(min=0)
    step = _Z - skew / 3
    return _standard_error(centred) * (step + step**2 * skew / 3 + step**3 * skew**2 / 27)


def _tail_allowance(sample: Sample, size: int, light: float) -> Cells:
    """How far the mean would rise if its `size` largest values had as heavy a tail as they may."""
    count = len(sample)
    largest = sample.topk(size + 1, dim=0).values
    tail, threshold = largest[:-1], largest[-1]
    # Hill's estimate of the Pareto shape. From a shape of 1 on, the mean is infinite.
    shape = (tail / threshold).log().mean(0).nan_to_num(0.0, 0.0)
    # It is above 0 for light tails too, so only its excess over theirs is in doubt.
    exponential = log1p(1 / log(count / size))
    doubt = size / float(scipy.special.gammaincinv(size, _MISS)) - 1
    shape = shape + _CAUTION * doubt * (shape - light * exponential).clamp(min=0)
    possible = torch.where(shape < 1, threshold / (1 - shape), inf)
    return (size / count * (possible - tail.mean(0))).clamp(min=0)


def _share_interval(share: Cells, error: Cells, count: int) -> tuple[Cells, Cells]:
    """Clopper and Pearson's, for as many trials as would give this standard error.

    It keeps an interval wide when no prompt, or every prompt, was a success.
    """
    share = share.clamp(0, 1)
    trials = (share * (1 - share) / error**2).nan_to_num(count).clamp(count, 1e9)
    hits, misses = (share * trials).numpy(), ((1 - share) * trials).numpy()
    low = torch.from_numpy(scipy.special.betaincinv(hits, misses + 1, _MISS))
    high = torch.from_numpy(scipy.special.betaincinv(hits + 1, misses, 1 - _MISS))
    return low.where(share > 0, 0), high.where(share < 1, 1)


def median_interval(sample: Sample, within: Range = ANY) -> tuple[Cells, Cells, Cells]:
    """The median, and the two order statistics that enclose the true one in any distribution."""
    count, ordered = len(sample), sample.sort(0).values.double()
    median = (ordered[(count - 1) // 2] + ordered[count // 2]) / 2
    if count < FEWEST_PROMPTS:
        return median, 0 * median + within[0], 0 * median + within[1]
    outside = int(scipy.special.bdtrik(_MISS, count, 0.5))
    return median, ordered[outside], ordered[count - 1 - outside]
