import sys

import pytest
import torch
from conftest import TINY, tiny_flags

import mechicl
from mechicl import Run, UserError


def test_a_callback_sees_each_step_and_changes_nothing(tiny_run, tmp_path):
    steps, rows, rates, weights = [], [], [], {}

    def watch(status):
        steps.append(status.step)
        rates.append(status.learning_rate)
        weights[status.step] = status.model.W_in.clone()
        if status.has_new_row:
            rows.append(status.row)
            status.model(torch.randn(2, 4, 1)).sum().backward()

    run = mechicl.train("lines", tmp_path, TINY, device="cpu", callbacks=[watch])
    assert steps == list(range(1, 61)) and rows == run.metric_rows()
    assert rates[0] == pytest.approx(0.01 / 20)
    assert weights[12].equal(run.model(12).W_in)
    assert run.record["files"] == tiny_run.record["files"]


def test_a_callback_that_spoils_the_model_and_fails_loses_no_saved_work(tiny_run, tmp_path):
    def spoil(status):
        if status.step == 40:
            status.model.embed.W_E.data.zero_()
            raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        mechicl.train("lines", tmp_path, TINY, device="cpu", callbacks=[spoil])
    assert Run(tmp_path).step == 26
    run = mechicl.train("lines", tmp_path, TINY, device="cpu")
    assert run.record["files"] == tiny_run.record["files"]


def test_callbacks_must_be_a_list_of_functions(tmp_path):
    for wrong in (print, [3]):
        with pytest.raises(UserError, match="list of functions"):
            mechicl.train("lines", tmp_path, callbacks=wrong)


def test_tensorboard_shows_each_row_once_after_a_resume(cli):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    with pytest.raises(ZeroDivisionError):
        mechicl.train(
            "lines", "run", TINY, tensorboard=True, callbacks=[lambda now: 1 / (55 - now.step)]
        )
    for _ in range(2):  # the second time, the run is finished
        cli("train", *tiny_flags(), "--out=run", "--tensorboard", "--no-report")
        shown = EventAccumulator("run/tensorboard").Reload().Scalars("loss")
        metrics = mechicl.open_run("run").metrics
        assert [each.step for each in shown] == metrics["step"].tolist()
        assert [each.value for each in shown] == pytest.approx(metrics["loss"].tolist())


def test_a_missing_tensorboard_is_named_before_training(cli, monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "torch.utils.tensorboard", None)
    assert "`tensorboard` extra" in cli("train", "--tensorboard", status=2)
    assert not (tmp_path / "runs").exists()
