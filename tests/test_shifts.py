"""A test is what its name says, and an estimator suits the task that it is tested on."""

from typing import ClassVar

import numpy as np
import pytest
import torch
from conftest import TINY

import mechicl
from mechicl import UserError, evaluate, make_spec, measure, probes, tasks
from mechicl.estimators import Estimator, LeastSquares, Ridge
from mechicl.evaluation import Test
from mechicl.evaluation.suites import build_tests, key_tests
from mechicl.tasks import TASKS, Noisy, Normal, Task, named_task
from mechicl.tasks.regression.suites import SUITES
from mechicl.training.settings import make_task


class OwnSlopes(tasks.FunctionClass):
    """A class that ignores the task's coefficients."""

    def sample(self, batch, dim, coefficients, rng):
        return {"w": torch.randn(batch, 1, dim, generator=rng)}

    def apply(self, xs, parameters):
        return (xs * parameters["w"]).sum(-1)


def errors(table):
    return table.pivot(index="test", columns="predictor", values="error")


def test_a_shift_that_changes_nothing_is_left_out_or_refused():
    task = Task(function=OwnSlopes(), dim=2, points=9, order="ascending")
    names = [test.name for test in build_tests(["profile"], task) + key_tests(task)]
    assert "inputs x 3" in names
    assert not [name for name in names if "coefficients" in name or name == "sorted"]
    for name in ("coefficients x 10", "coefficient-scale", "sorted"):
        with pytest.raises(UserError, match=r"change nothing|does not fit"):
            build_tests([name], task)
    assert set(probes.context_use(Ridge(), task=task, prompts=8)["test"]) == {"coefficients x 1"}


@pytest.mark.parametrize("name", TASKS)
def test_every_shift_of_every_task_moves_its_prompts(name):
    task = named_task(name, dim=3, points=6)
    usual = task.prompts(8)
    for test in build_tests(["profile"], task)[1:]:
        shifted = test.task.prompts(8)
        same = shifted.xs.equal(usual.xs) and shifted.ys.equal(usual.ys)
        assert not same or shifted.queries is not None, test.name


@pytest.mark.parametrize("inputs", [Normal(std=5), tasks.Uniform(low=0, high=9)], ids=str)
@pytest.mark.parametrize("name", ["half subspace", "skewed covariance", "square-root"])
def test_shifts_keep_the_scale_of_the_inputs(name, inputs):
    task = named_task("linear", dim=6, inputs=inputs)
    (test,) = build_tests([name], task)
    usual, shifted = task.prompts(4000).xs, test.task.prompts(4000).xs
    assert float(shifted.square().mean() / usual.square().mean()) == pytest.approx(1, abs=0.05)
    assert torch.linalg.matrix_rank(shifted[0]) == (3 if name == "half subspace" else 6)


def test_scaled_inputs_take_their_means_along():
    task = named_task("gaussian-mixture")
    (test,) = build_tests(["inputs x 3"], task)
    torch.testing.assert_close(test.task.prompts(4).xs, 3 * task.prompts(4).xs)


def test_a_suite_is_built_only_when_it_is_asked_for(monkeypatch):
    def unfit(task, longest):
        raise UserError("It does not fit.")

    monkeypatch.setitem(SUITES, "garg", tasks.Suite("", unfit))
    assert len(build_tests(["in-distribution", "sorted", "noise 0.5"], Task())) == 3
    assert "garg" not in {test.columns["suite"] for test in build_tests(["profile"], Task())}
    with pytest.raises(UserError, match="does not fit"):
        build_tests(["garg"], Task())


def test_two_tests_cannot_share_a_name():
    narrow, wide = (Test("mine", Task(coefficients=Normal(std=std))) for std in (1, 3))
    assert len(evaluate("zero", [narrow, narrow], prompts=8, by_length=False)) == 1
    with pytest.raises(UserError, match="2 different tests are named 'mine'"):
        evaluate("zero", [narrow, wide])


@pytest.mark.parametrize(
    "task",
    [
        make_spec("retrieval", {"task.inputs.count": 20}).task,
        make_spec("retrieval", {"task": {"function": {"count": 20}}}).task,
        make_spec("lines", {"task": "retrieval", "task.inputs.count": 20}).task,
        make_task(named_task("retrieval"), None, {"task.inputs.count": 20}),
        named_task("retrieval", inputs=tasks.Words(count=20)),
    ],
)
def test_twenty_words_have_twenty_labels(task):
    prompt = task.replace(points=400).prompts(1)
    assert len(prompt.xs[0].unique(dim=0)) == len(prompt.ys[0].unique(dim=0)) == 20


def test_a_named_estimator_suits_each_test_of_ones_own():
    tests = [Test("mine", named_task("linear", dim=5, points=6)), Test("lines", Task(points=6))]
    table = evaluate("least-squares", tests, prompts=64)
    assert table.query("k == 5")["error"].max() < 1e-6


@pytest.mark.parametrize(("std", "penalty"), [(1, 0.25), (2, 0.0625)])
def test_ridge_takes_the_best_penalty_for_the_noise(std, penalty):
    task = named_task("linear", dim=4, points=8, coefficients=Normal(std=std))
    rivals = {"named": "ridge", "best": Ridge(penalty=penalty)}
    rivals |= {f"x {factor}": Ridge(penalty=factor * penalty) for factor in (0.25, 4)}
    for tested, suite in (
        (task, "noise 0.5"),
        (task.replace(labels=Noisy(std=0.5)), "in-distribution"),
    ):
        row = errors(evaluate(rivals, suite, task=tested, by_length=False)).iloc[0]
        assert row["named"] == row["best"] == row.min()


def test_a_noisy_tasks_baselines_include_ridge():
    assert (
        "ridge"
        in measure("zero", "sorted", task="noisy", prompts=8, with_baselines=True).predictors
    )


def test_the_pool_posterior_takes_the_noise_of_its_test():
    task = named_task("pool", dim=3, points=6, function=tasks.Pool(size=50))
    shifted, noisy = (
        evaluate("pool-posterior", suite, task=each, prompts=64)["error"]
        for each, suite in ((task, "noise 1.0"), (task.replace(labels=Noisy()), "in-distribution"))
    )
    np.testing.assert_allclose(shifted, noisy)


def test_dimensions_that_the_curriculum_had_not_reached_are_untrained(tmp_path):
    run = mechicl.train("linear", tmp_path, TINY | {"snapshots": 3}, device="cpu")
    table = evaluate([run.model(run.snapshots[1]), run], "in-distribution", prompts=8)
    assert table["untrained"].tolist() == [True] * 9 + [False] * 9


class Leaky:
    def __init__(self, predict):
        self.predict = predict


class WholeFit(Estimator):
    abstract: ClassVar[bool] = True

    def estimate(self, xs, ys, queries):
        return queries @ torch.linalg.lstsq(xs, ys).solution


def honest(xs, ys):
    return LeastSquares().predict(xs, ys)


LEAKS = {
    "the whole fit": lambda xs, ys: xs @ torch.linalg.lstsq(xs, ys).solution,
    "a hundredth of it": lambda xs, ys: honest(xs, ys) + 0.01 * ys,
    "at one point": lambda xs, ys: honest(xs, ys).where(torch.arange(41)[:, None] != 29, ys),
    "under noise": lambda xs, ys: ys + 0.1 * torch.randn_like(ys),
    "later inputs": lambda xs, ys: honest(xs - xs.mean(1, keepdim=True), ys),
}


@pytest.mark.parametrize("leak", LEAKS)
def test_every_leak_is_caught_every_time(leak):
    for dim in (1, 5, 20) * 4:
        with pytest.raises(UserError, match="looks ahead"):
            evaluate(Leaky(LEAKS[leak]), "in-distribution", task=named_task("linear", dim=dim))


def test_a_leak_is_caught_by_whatever_route_it_comes(tmp_path):
    class OnQueries:
        predict = staticmethod(honest)

        def predict_queries(self, xs, ys, queries):
            return WholeFit().estimate(xs, ys, queries)

    (tmp_path / "p.csv").write_text("x,y\n1,3\n2,5\n4,\n")
    routes = [
        lambda: mechicl.predict_file(WholeFit(), tmp_path / "p.csv"),
        lambda: evaluate(WholeFit()),
        lambda: evaluate(OnQueries(), ["in-distribution", "random quadrants"]),
        lambda: probes.algorithm(WholeFit()),
        lambda: probes.algorithm(Ridge(), candidates=[WholeFit()]),
        lambda: probes.boundary(WholeFit()),
    ]
    for route in routes:
        with pytest.raises(UserError, match="looks ahead"):
            route()


def test_a_random_predictor_that_keeps_the_rule_is_scored():
    noisy = Leaky(lambda xs, ys: honest(xs, ys) + torch.randn_like(ys))
    for _ in range(10):
        table = evaluate(noisy, "in-distribution", task="linear", prompts=64, by_length=False)
        assert table["error"].item() == pytest.approx(1 / 5, rel=0.3)
