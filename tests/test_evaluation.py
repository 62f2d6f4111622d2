import json

import numpy as np
import pytest
import torch
from conftest import TINY, random_model

import mechicl
from mechicl import UserError, evaluate, probes, tasks
from mechicl.evaluation import Test
from mechicl.evaluation.suites import build_tests
from mechicl.tasks import TASKS, named_task
from mechicl.tasks.regression.suites import SUITES

REFERENCE_ROWS = {
    "coefficient-shift": [2.19, 7.05, 19.22, 33.94, 52.23, 73.08, 86.02, 127.43, 165.27, 199.31],
    "coefficient-shift-uniform": [
        1.52,
        4.43,
        13.55,
        19.94,
        30.81,
        44.75,
        52.71,
        76.11,
        105.43,
        128.52,
    ],
}


@pytest.mark.parametrize("suite", REFERENCE_ROWS)
def test_the_zero_predictor_gives_naims_reference_rows(cli, suite):
    rows = json.loads(cli("eval", "zero", "least-squares", "--suite", suite, "--json"))
    zero = [row for row in rows if row["predictor"] == "zero"]
    assert [row["sigma"] for row in zero] == list(range(1, 11))
    assert [round(row["error"], 2) for row in zero] == REFERENCE_ROWS[suite]
    assert [row["error_rate"] for row in zero] == pytest.approx([1] * 10)
    assert max(row["error"] for row in rows if row["predictor"] == "least-squares") < 1e-9


def test_errors_match_theory_and_a_direct_computation():
    task = named_task("linear", dim=8, points=12)
    table = evaluate("least-squares", "in-distribution", task=task, prompts=3000)
    np.testing.assert_allclose(table["error"], np.maximum(0, 1 - np.arange(12) / 8), atol=0.09)
    direct = task.prompts(300).ys.double().square().mean((0, 2)) / 8
    np.testing.assert_allclose(
        evaluate("zero", "in-distribution", task=task, prompts=300)["error"], direct
    )


def test_gargs_shifts_on_least_squares():
    table = evaluate(
        ["least-squares", "zero"],
        "garg",
        task=named_task("linear", dim=6, points=20),
        by_length=False,
    )
    errors = table.pivot(index="test", columns="predictor", values="error")
    assert errors.loc["orthogonal query", "least-squares"] == pytest.approx(
        errors.loc["orthogonal query", "zero"]
    )
    assert errors["least-squares"].drop(["orthogonal query", "label noise"]).max() < 1e-8
    np.testing.assert_allclose(errors["zero"], 1, atol=0.12)


@pytest.mark.parametrize("name", TASKS)
def test_the_profile_runs_on_every_task(name):
    task = named_task(name, dim=3, points=4)
    results = mechicl.measure(random_model(task), prompts=4, with_baselines=True)
    assert np.isfinite(results.by_length["error"]).all()
    assert (
        {"in-distribution", "sorted", "long-prompts"}
        <= set(results.summary["suite"])
        <= set(SUITES)
    )


def test_unseen_labels_are_unseen():
    for shift in [(50, 450), (100, 2000), (0, 4000)]:
        task = named_task("retrieval", labels=tasks.WordLabels(shift=shift))
        for test in build_tests(["unseen-labels"], task):
            low, high = test.task.labels.shift
            assert not set(range(low, high + 4)) & set(range(shift[0], shift[1] + 4))


def test_long_prompts_are_marked_or_refused(tiny_run):
    table = evaluate([tiny_run, "zero"], "long-prompts", prompts=4)
    assert table["untrained"].tolist() == [False] * 9 + [True] * 13 + [False] * 22
    with pytest.raises(UserError, match=r"at most 101 points.*learned positions"):
        evaluate(tiny_run, [Test("long", tasks.Task(points=102))])


def test_spread_over_seeds(tiny_run, tmp_path):
    other = mechicl.train("lines", tmp_path / "b", TINY, seed=1, device="cpu")
    table = evaluate([tiny_run, other, "zero"], "in-distribution", prompts=8, by_length=False)
    assert table["seeds"].tolist()[:2] == [2, 2]
    assert table["seed_std"][0] == pytest.approx(np.std(table["error"][:2], ddof=1))
    assert np.isnan(table["seed_mean"][2])


def test_a_test_is_not_called_in_distribution_for_a_model_of_another_task(tiny_run):
    table = evaluate(
        tiny_run, "in-distribution", task=tasks.Task(function="cubic"), prompts=64, by_length=False
    )
    assert table["test"].item() == f"cubic, dim 1, 41 points (not the task of {tiny_run.name})"


def test_no_error_rate_where_least_squares_gains_nothing():
    assert (
        evaluate("zero", "orthogonal query", task="linear", prompts=64)["error_rate"].isna().all()
    )


class Mine:
    def __init__(self, predict):
        self.predict = predict


def test_any_object_can_be_scored_but_not_a_wrong_one():
    table = evaluate([Mine(lambda xs, ys: ys.zero_().numpy()), "zero"], "garg", prompts=8)
    errors = table.groupby("predictor")["error"].sum()
    assert errors["Mine"] == errors["zero"] > 0
    with pytest.raises(UserError, match="labels' shape"):
        evaluate(Mine(lambda xs, ys: 0 * ys[..., 0]))


@pytest.mark.parametrize("prompts", [1, 7])
def test_a_few_prompts_give_an_error_and_no_bounds(prompts):
    table = evaluate("zero", "in-distribution", prompts=prompts)
    assert np.isfinite(table[["error", "median"]]).all(axis=None)
    assert (table[["low", "median_low"]] == 0).all(axis=None)
    assert (table[["high", "median_high"]] == np.inf).all(axis=None)


def test_no_score_comes_from_a_number_that_is_not_finite():
    with pytest.raises(UserError, match="Mine gives a prediction that is not finite after 0"):
        evaluate(Mine(lambda xs, ys: torch.zeros_like(ys) / 0), prompts=8)
    model = random_model()
    model.blocks[0].attn.W_V.data[0] = torch.inf
    for probe in (probes.prefix_matching, probes.attribution, probes.head_ablation):
        with pytest.raises(UserError, match="not finite"):
            probe(model, prompts=8)
    for probe in (probes.boundary, probes.saturation, probes.context_use):
        with pytest.raises(UserError, match=r"not finite|overflows"):
            probe(model, prompts=8)
    with pytest.raises(UserError, match="not finite"):
        probes.composition(model)
