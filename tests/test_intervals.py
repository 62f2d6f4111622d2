"""Intervals against distributions whose means are known."""

import json
import math

import numpy as np
import pytest
import torch
from scipy import stats

import mechicl
from mechicl.evaluation.estimates import GROUPS, Estimate, RunningMean, mean_of
from mechicl.evaluation.intervals import SHARE, median_interval
from mechicl.report import curves, dots, results_page
from mechicl.tasks import named_task

REPEATS = 500
LAWS = {
    "normal": stats.norm(),
    "chi-square": stats.chi2(1),
    "lognormal": stats.lognorm(2),
    "Pareto": stats.pareto(1.3),
    "Student": stats.t(1.5),
}


def draw(law, count, seed=0):
    return torch.from_numpy(law.rvs((count, REPEATS), np.random.default_rng(seed)))


def coverage(columns, truth):
    return np.mean((columns["low"] <= truth) & (truth <= columns["high"]))


@pytest.mark.parametrize("count", [16, 256, 1280])
@pytest.mark.parametrize("name", LAWS)
def test_a_mean_is_covered_nine_times_in_ten(name, count):
    assert coverage(mean_of(draw(LAWS[name], count)).columns("mean"), LAWS[name].mean()) >= 0.9


def test_paired_differences_and_ratios_are_covered():
    shared, heavy = draw(LAWS["chi-square"], 256), draw(LAWS["Pareto"], 256, seed=1)
    first, second = mean_of(shared).draws, mean_of(shared + heavy).draws
    excess = LAWS["Pareto"].mean()
    assert coverage(Estimate(first - second).columns("difference"), -excess) >= 0.9
    assert coverage(Estimate(second / first).columns("ratio"), 1 + excess) >= 0.9


def test_pairing_cancels_what_two_estimates_share():
    shared = draw(LAWS["Pareto"], 256)
    difference = Estimate(mean_of(shared + 1).draws - mean_of(shared).draws).columns("difference")
    np.testing.assert_allclose([difference["low"], difference["high"]], 1, atol=1e-6)


@pytest.mark.parametrize("count", [256, 1280, 2 * GROUPS + 100])
@pytest.mark.parametrize("law", [stats.norm(), stats.expon()], ids=["normal", "exponential"])
def test_light_tails_keep_the_width_of_the_standard_error(law, count):
    columns = mean_of(draw(law, count)).columns("mean")
    width = np.median(columns["high"] - columns["low"])
    assert width == pytest.approx(2 * 1.96 / math.sqrt(count), rel=0.15)


@pytest.mark.parametrize("chance", [0.02, 0.1, 0.5, 0.97])
def test_a_share_is_covered_even_when_every_prompt_agrees(chance):
    hits = draw(stats.bernoulli(chance), 16)
    assert coverage(mean_of(hits).columns("share", within=SHARE), chance) >= 0.95


@pytest.mark.parametrize("count", [8, 9, 64, 1280])
def test_the_median_has_the_narrowest_order_statistics_that_cover(count):
    median, low, high = median_interval(torch.randperm(count)[:, None].float())
    assert (median, low + high) == ((count - 1) / 2, count - 1)
    assert stats.binom.cdf(low, count, 0.5) <= 0.025 < stats.binom.cdf(low + 1, count, 0.5)


def test_batches_give_what_the_whole_gives_in_bounded_memory():
    values, running = draw(LAWS["lognormal"], 5000)[:, :3], RunningMean()
    for batch in (values[:0], *values.split(700)):
        running.add(batch)
    draws = running.result().draws
    assert len(draws) == 1 + GROUPS
    torch.testing.assert_close(draws, mean_of(values).draws)
    torch.testing.assert_close(draws[0], values.mean(0))
    torch.testing.assert_close(draws[1], values[torch.arange(5000) % GROUPS > 0].mean(0))


def test_least_squares_under_noise_has_an_open_mean_and_a_firm_median():
    task = named_task("noisy", dim=20)
    results = [
        mechicl.measure("least-squares", "in-distribution", task=task, seed=seed) for seed in (0, 1)
    ]
    first, second = (each.summary.iloc[0] for each in results)
    assert first["high"] == second["high"] == np.inf
    assert first["median"] == pytest.approx(second["median"], rel=0.1)
    prompts = task.prompts(1280)
    predicted = results[0].predictors["least-squares"].predict(prompts.xs, prompts.ys)
    errors = (predicted - prompts.ys)[:, 20:].square().mean((1, 2)).numpy() / 20
    assert first["median"] == pytest.approx(np.median(errors), rel=1e-4)
    assert first["worst_share"] == pytest.approx(np.sort(errors)[-13:].sum() / errors.sum(), 1e-4)
    assert "A few prompts carry that mean" in results_page(results[0]).html()


def test_an_open_end_is_null_in_json_and_rounding_is_never_open(cli):
    arguments = ("eval", "lines", "least-squares", "--suite=in-distribution", "--summary")
    model, exact = json.loads(cli(*arguments, "--json"))
    assert model["high"] is None or model["high"] > 0.00029  # the mean over 100,000 prompts
    assert model["median_low"] < model["median"] < model["median_high"] < model["error"]
    assert exact["high"] < 1e-8
    assert cli(*arguments).count("(median ") == 1


def test_an_open_end_is_marked_on_a_curve_and_runs_off_a_dot_plot():
    table = mechicl.evaluate("zero", "in-distribution", prompts=4)
    curve, dot = curves(table, "k", "error")[0], dots(table, "k", "error")[0]
    band, line, marks, key = curve.data
    assert max(band.y) == max(line.y)
    assert marks.marker.symbol == "triangle-up-open" and list(marks.y) == list(line.y)
    assert key.showlegend
    assert np.isfinite(dot.data[0].error_x.array).all()
