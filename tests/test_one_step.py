"""The single linear layer, built by hand and trained, against a step of gradient descent."""

import pytest
import torch
from torch.testing import assert_close

import mechicl
from mechicl import probes
from mechicl.errors import NotApplicable
from mechicl.model.one_step import gradient_step_model
from mechicl.tasks import named_task

BEST_RATE, BEST_LOSS = 6.06, 0.2062


def stepped(xs, ys, rate):
    """Each prompt's weights after one step from 0 on all points but the last, by autograd."""

    def loss(weights):
        return (xs[:, :-1] @ weights - ys[:, :-1]).square().mean(1).sum() / 2

    return -rate * torch.func.grad(loss)(torch.zeros(len(xs), xs.shape[-1], ys.shape[-1]))


@pytest.mark.parametrize("name", ["linear", "linear-retrieval"])
def test_the_hand_built_weights_take_one_step(name):
    task = named_task(name, dim=3, points=6)
    prompts = task.prompts(5)
    found = gradient_step_model(task, 0.7).predict(prompts.xs, prompts.ys)
    assert not found[:, 0].any()
    for points in range(2, 7):
        xs, ys = prompts.xs[:, :points], prompts.ys[:, :points]
        assert_close(found[:, points - 1], (xs[:, -1:] @ stepped(xs, ys, 0.7))[:, 0])


@pytest.mark.parametrize(("rate", "name"), [(1.0, "averaging"), (6.06, "averaging:rate=6.06")])
def test_the_algorithm_probe_finds_the_planted_step(rate, name):
    task = named_task("linear", dim=3, points=8)
    table = probes.algorithm(gradient_step_model(task, rate), prompts=16)
    closest = table[table["rank"] == 1]
    assert set(closest["candidate"]) == {name}
    assert closest["gap"].max() < 1e-8
    assert table[table["candidate"] == "steepest-descent:steps=1"]["gap"].min() > 0.01


def test_a_summary_counts_only_the_prediction_that_was_trained(tmp_path):
    run = mechicl.train("one-step", tmp_path / "run", {"steps": 2}, device="cpu")
    results = mechicl.measure([run, "averaging"], ["in-distribution", "long-prompts"], prompts=8)
    rows, summary = (
        t.query("suite == 'in-distribution'") for t in (results.by_length, results.summary)
    )
    assert list(summary["k_from"]) == list(summary["k_to"]) == [10, 10]
    assert list(summary["error"]) == pytest.approx(list(rows.query("k == 10")["error"]))
    assert list(rows.query("untrained")["k"]) == list(range(10))
    assert list(results.summary["untrained"]) == [False, False, True, False]


def test_the_hole_is_not_fitted_to_predictions_that_were_never_trained(tmp_path):
    run = mechicl.train("lines-hole", tmp_path, {"steps": 2, "loss_weights": "last"}, device="cpu")
    with pytest.raises(NotApplicable, match="more than the last"):
        probes.hole(run.model())


def test_the_preset_trains_to_the_best_step(tmp_path):
    run = mechicl.train("one-step", tmp_path / "run", {"seed": 3}, device="cpu")
    model, prompts = run.model(), run.spec.task.prompts(20_000)
    trivial_loss = prompts.ys.square().mean().item() / 2
    assert run.metric_rows()[-1]["late_error"] == pytest.approx(BEST_LOSS / trivial_loss, rel=0.06)
    xs, ys = prompts.xs.clone().requires_grad_(), prompts.ys
    weights = stepped(prompts.xs, ys, BEST_RATE)
    ours = model.outputs(model.to_tokens(xs, ys))[:, -1]
    loss, best = (
        (each - ys[:, -1]).square().mean().item() / 2
        for each in (ours, (prompts.xs[:, -1:] @ weights)[:, 0])
    )
    assert best == pytest.approx(BEST_LOSS, rel=0.04)
    assert loss == pytest.approx(best, rel=0.02)
    (gradient,) = torch.autograd.grad(ours.sum(), xs)
    assert torch.cosine_similarity(gradient[:, -1], weights[..., 0]).mean() > 0.99
