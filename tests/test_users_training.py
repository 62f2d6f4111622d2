"""A user's own task, model and optimiser in the one loop."""

import json
import signal
from math import log
from pathlib import Path

import pytest
import torch
from conftest import TINY, advance, tiny_flags
from torch.nn.functional import cross_entropy, l1_loss
from torch.testing import assert_close

import mechicl
from mechicl import Run, UserError, make_spec
from mechicl.fitting import fit, fit_together
from mechicl.model import Blueprint
from mechicl.training import Optimizer, Trainer

pytestmark = pytest.mark.usefixtures("users_classes")
CPU = torch.device("cpu")
OWN = {"model": "running-sum", "steps": 30, "batch_size": 8, "task.points": 9, "snapshots": 2}


def stopped(spec, folder, step=13):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    with pytest.raises(KeyboardInterrupt):
        fit(spec, folder, CPU, lambda now: now.step == step and signal.raise_signal(signal.SIGINT))
    assert Run(folder).step == step


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"task": "cycles", "optimizer": "sgd", "optimizer.momentum": 0.9, "weight_decay": 0.1},
        {"optimizer": "rms-prop", "task": "outliers"},
        {"optimizer": "jitter"},
        {"optimizer": "jitter", "model": "transformer", "model.layers": 1, "model.width": 8},
    ],
    ids=str,
)
def test_it_resumes_bit_identically_whatever_the_global_generator_holds(tmp_path, changes):
    spec, before = make_spec("lines", OWN | changes), torch.get_rng_state()
    whole = fit(spec, tmp_path / "whole", CPU)
    assert torch.get_rng_state().equal(before)
    torch.rand(3)
    stopped(spec, tmp_path / "broken")
    assert fit(spec, tmp_path / "broken", CPU).record["files"] == whole.record["files"]


def test_dropout_and_buffers_work_in_the_step_and_nowhere_else(users_classes, tmp_path):
    trainer, masks = Trainer(make_spec("lines", OWN), CPU), []
    module = trainer.model.module
    module.dropout.register_forward_hook(lambda _, __, output: masks.append(output == 0))
    advance(trainer)
    advance(trainer)
    trainer.model(torch.randn(2, 4, 1))
    assert masks[0].any() and not masks[0].equal(masks[1]) and not masks[2].any()
    assert module.norm.num_batches_tracked == 2 and module.frozen.eq(1).all()


@pytest.mark.parametrize(
    ("task", "loss"),
    [("cycles", lambda outputs, ys: cross_entropy(outputs.mT, ys)), ("outliers", l1_loss)],
)
def test_the_gradient_is_that_of_the_tasks_own_loss(task, loss):
    trainer = Trainer(make_spec("lines", TINY | {"task": task, "recipe": "paper"}), CPU)
    model, batch = Trainer(trainer.spec, CPU).model, trainer.batch()
    expected = loss(model(model.to_tokens(batch.xs, batch.ys))[:, model.layout.queries], batch.ys)
    expected.backward()
    advance(trainer)
    assert trainer.log[0]["loss"] == pytest.approx(expected.item(), rel=1e-5)
    assert_close(trainer.model.embed.W_E.grad, model.embed.W_E.grad)


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (lambda _, predictions, ys: (predictions - ys).abs(), "one number for each point"),
        (lambda _, predictions, ys: (predictions - ys).abs().mean(), "one number for each point"),
        (lambda _, predictions, ys: (predictions - ys).abs().mean(-1) - 99, "never be below 0"),
    ],
)
def test_a_loss_that_breaks_the_rules_is_refused(users_classes, monkeypatch, loss, message):
    monkeypatch.setattr(users_classes["AbsoluteError"], "loss", loss)
    with pytest.raises(UserError, match=message):
        advance(Trainer(make_spec("lines", TINY | {"task": "outliers"}), CPU))


def test_a_task_on_symbols_is_learnt(tmp_path):
    keys = {"task": "cycles", "task.symbols": 4, "steps": 150, "model.layers": 1, "batch_size": 16}
    last = mechicl.train("lines", tmp_path, TINY | keys).metric_rows()[-1]
    assert last["late_error"] < 0.1
    # The first two successors cannot be known, and cost log 3 and log 2.
    assert (log(3) + log(2)) / 9 * 0.9 < last["loss"] < 0.4


def test_symbols_stack_and_a_users_loss_does_not(tmp_path, device, monkeypatch):
    keys = TINY | {"steps": 5, "model.layers": 1, "recipe": "paper", "curriculum.points": 4}
    specs = {
        tmp_path / f"{task}{seed}": make_spec("lines", keys | {"task": task, "seed": seed})
        for task in ("cycles", "outliers")
        for seed in (0, 1)
    }
    assert not fit_together(specs, device)
    for folder, spec in specs.items():
        run, alone = Run(folder), fit(spec, folder.with_suffix(".alone"), device, eager=True)
        stacked = "stacked" in run.record["environments"][0]["acceleration"]
        assert stacked == (spec.task.name == "cycles")
        assert_close(run.model().W_in, alone.model().W_in, atol=2e-5, rtol=0)


def test_a_users_model_in_a_sweep_and_as_a_parent(cli):
    Path("grid.toml").write_text(
        'model = "running-sum"\nsteps = 3\ntask.points = 8\n'
        "[grid]\nmodel.width = [4, 8]\n[evaluate]\nprompts = 8\n"
    )
    rows = json.loads(cli("sweep", "grid.toml", "--json", "--workers=1"))
    assert all(row["trained"] for row in json.loads(cli("sweep", "grid.toml", "--plan", "--json")))
    assert Path(rows[1]["run"]).name.startswith("affine-running-sum-seed0-")
    child = mechicl.train("lines", "child", OWN, start_from=rows[1]["run"])
    assert_close(child.model(0).state_dict(), mechicl.load(rows[1]["run"]).state_dict())
    with pytest.raises(UserError, match=r"same model\.width"):
        mechicl.train("lines", "other", OWN, start_from=rows[0]["run"])
    with pytest.raises(UserError, match=r"same model\.kind"):
        mechicl.train("lines", "other", start_from=rows[0]["run"])


@pytest.mark.parametrize("change", ["forward", "shape"])
def test_a_run_whose_models_code_has_changed_is_refused(
    users_classes, tmp_path, monkeypatch, change
):
    spec, network = make_spec("lines", OWN), users_classes["Network"]
    fit(spec, tmp_path / "whole", CPU)
    stopped(spec, tmp_path / "broken")
    with monkeypatch.context() as patch:
        if change == "forward":
            patch.setattr(network, "gain", 1.01)
        else:
            patch.setattr(type(spec.model), "build", lambda _, task: network(task, 5))
        for step in (None, 0):
            with pytest.raises(UserError, match="model has changed"):
                mechicl.load(tmp_path / "whole", step)
        for folder in ("whole", "broken"):
            with pytest.raises(UserError, match="code of its model has changed"):
                fit(spec, tmp_path / folder, CPU)
    assert fit(spec, tmp_path / "broken", CPU).finished
    del Blueprint.kinds["running-sum"]
    with pytest.raises(UserError, match="--plugin"):
        mechicl.load(tmp_path / "whole")


def test_a_model_that_looks_ahead_is_not_trained(users_classes, tmp_path, monkeypatch):
    network = users_classes["Network"]
    forward = network.forward
    monkeypatch.setattr(network, "forward", lambda net, tokens: forward(net, tokens.flip(1)))
    with pytest.raises(UserError, match="looks ahead"):
        mechicl.train("lines", tmp_path, OWN)


def test_a_run_loads_without_the_code_of_its_optimiser(cli):
    keys = tiny_flags(steps=2, optimizer="rms-prop")
    cli("train", *keys, "--out=run", "--no-report")
    del Optimizer.kinds["rms-prop"]
    assert mechicl.load("run").W_in.isfinite().all()
    with pytest.raises(UserError, match="--plugin"):
        fit(Run("run").spec, "again", CPU)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda model: None, "must return a torch.optim.Optimizer"),
        (lambda model: torch.optim.LBFGS(model.parameters()), "needs a closure"),
        (lambda model: torch.optim.SGD([{"params": model.parameters(), "x": print}]), "holds a"),
    ],
)
def test_an_optimiser_that_cannot_work_is_explained(tmp_path, build, message):
    class Odd(Optimizer):
        def build(self, model, learning_rate):
            return build(model)

    with pytest.raises(UserError, match=message):
        mechicl.train("lines", tmp_path, OWN, optimizer="odd")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model": "running-sum", "init": "large"}, "init cannot apply"),
        ({"model": "running-sum", "head_decay": 0.1}, "head_decay needs"),
        ({"task": "cycles", "curriculum.dim": 1}, "only a regression task"),
        ({"task": "outliers", "curriculum.error": 0.5}, "only a regression task"),
    ],
)
def test_keys_that_cannot_apply_are_refused(changes, message):
    with pytest.raises(UserError, match=message):
        make_spec("lines", changes)


def test_what_a_preset_or_recipe_cannot_apply_is_left_out():
    assert make_spec("retrieval", {"model": "running-sum"}).head_decay == 0
    assert make_spec("linear-20", {"task": "outliers", "task.dim": 5}).curriculum.dim is None
    own = make_spec("lines").replace(model="running-sum")
    assert (own.init, own.replace(model="transformer").init) == (None, "large")


def test_init_is_refused_where_the_weights_come_from_a_parent(tiny_run, tmp_path):
    with pytest.raises(UserError, match="init has no effect"):
        mechicl.train("lines", tmp_path, TINY, init="gpt2", start_from=tiny_run.folder)


def test_an_optimiser_is_built_on_the_parents_weights(tiny_run, tmp_path):
    seen = []

    class Copying(Optimizer):
        def build(self, model, learning_rate):
            seen.append(model.W_in.clone())
            return torch.optim.SGD(model.parameters(), learning_rate)

    mechicl.train("lines", tmp_path, TINY, steps=1, optimizer="copying", start_from=tiny_run.folder)
    assert seen[0].equal(tiny_run.model().W_in)


def test_a_table_trains_and_resumes(cli, device):
    rows = torch.randn(200, 2, generator=torch.Generator().manual_seed(0)).tolist()
    Path("data.csv").write_text("a,b,y\n" + "".join(f"{a},{b},{a - b}\n" for a, b in rows))
    keys = {"task": "data.csv", "task.target": "y", "steps": 4, "model.layers": 1}
    with pytest.raises(ZeroDivisionError):
        mechicl.train(
            "lines", "run", TINY | keys, device=device, callbacks=[lambda now: 1 / (3 - now.step)]
        )
    cli("train", *tiny_flags(**keys), "--out=run", f"--device={device}", "--no-report")
    assert [each["from_step"] for each in Run("run").record["environments"]] == [0, 2]
    assert Run("run").finished and Run("run").spec.task.dim == 2
