import pandas as pd
import pytest
import torch
from conftest import TINY
from torch.testing import assert_close

import mechicl
from mechicl import make_spec
from mechicl.fitting import fit, fit_together
from mechicl.training import Trainer
from mechicl.training.stack import Stack


@pytest.mark.parametrize(
    ("changes", "device"),
    [
        ({"recipe": "paper"}, "cpu"),
        ({"model.normalise_labels": True}, "cpu"),
        ({"optimizer": "sgd", "optimizer.momentum": 0.9, "weight_decay": 1, "clip": 0.3}, "cuda"),
        ({"optimizer": "adam", "loss_weights": "last"}, "cpu"),
        ({"head_decay": 0.01}, "cuda"),
    ],
    indirect=["device"],
    ids=str,
)
def test_stacked_runs_match_their_solo_runs(tmp_path, monkeypatch, changes, device):
    # bf16 would turn the two paths' different rounding into different runs.
    monkeypatch.setattr("mechicl.training.step.has_bf16_units", lambda _: False)
    base = TINY | {"steps": 30, "task.points": 14, "learning_rate": 1e-3} | changes
    variants = [{"seed": 0}, {"seed": 1, "curriculum": "none"}, {"task": "quadratic"}]
    specs = {
        tmp_path / str(index): make_spec("linear", base | own) for index, own in enumerate(variants)
    }
    sizes, take = [], Stack.take
    monkeypatch.setattr(
        Stack, "take", lambda stack, *given: (sizes.append(len(stack.specs)), take(stack, *given))
    )

    def interrupt(status):
        if status.step == 17:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fit_together(specs, device, interrupt)
    assert not fit_together(specs, device)
    assert set(sizes) == {3}
    for folder, spec in specs.items():
        stacked, solo = mechicl.open_run(folder), fit(spec, folder.with_suffix(".solo"), device)
        assert_close(stacked.model().W_in, solo.model().W_in, atol=2e-5, rtol=0)
        pd.testing.assert_frame_equal(stacked.metrics, solo.metrics, rtol=1e-3)


def test_one_diverging_member_leaves_the_stack_alone(tmp_path):
    specs = {
        tmp_path / "a": make_spec("lines", TINY | {"task.coefficients.std": 1e30}),
        tmp_path / "b": make_spec("lines", TINY),
    }
    assert list(fit_together(specs, torch.device("cpu"))) == [tmp_path / "a"]
    assert mechicl.load(tmp_path / "b").W_in.isfinite().all()


def test_a_stack_in_bf16_has_its_members_own_losses_and_gradients(monkeypatch, device):
    monkeypatch.setattr("mechicl.training.step.has_bf16_units", lambda _: True)
    specs = [make_spec("lines", TINY | {"seed": seed}) for seed in range(2)]
    members, solos = ([Trainer(spec, device) for spec in specs] for _ in range(2))
    stack = Stack(specs, Trainer(specs[0], device).model)
    stack.adopt(members)
    stack.take([member.batch() for member in members], 1e-3)
    for index, solo in enumerate(solos):
        solo.update(solo.batch(), 1e-3)
        assert_close(stack.totals[index], solo.optimise.totals, rtol=0.02, atol=0)
        name = "blocks.0.attn.W_V"
        own, stacked = solo.optimise.weights[name].grad, stack.weights[name].grad[index]
        assert (stacked - own).norm() < 0.03 * own.norm()
