"""`mechicl check` passes on a sound machine, and each of its rows can fail."""

import json
import sys
from unittest import mock

import pytest
import torch
from step_faults import frozen_rate, plant, stale_batch

from mechicl import check
from mechicl.cli import main
from mechicl.estimators import Ridge
from mechicl.model.layers import Unembed
from mechicl.training import Trainer


@pytest.fixture
def only(monkeypatch, capsys):
    """Run the command with one kind of check, on tiny models. Gives the rows that are not ok."""
    monkeypatch.setattr(check, "_TIMED_SECONDS", 0.001)
    monkeypatch.setitem(check._SMALL_RUN, "model.layers", 1)
    monkeypatch.setattr(check, "STACKED_MODELS", 2)

    def run(kind, status):
        for name in {"_estimators", "_rank_deficient", "_probes", "_resume", "_step"} - {kind}:
            monkeypatch.setattr(check, name, lambda *_, **__: check.Outcome("ok", ""))
        monkeypatch.setattr(sys, "argv", ["mechicl", "check", "--json"])
        with pytest.raises(SystemExit, match=f"^{status}$"):
            main()
        rows = json.loads(capsys.readouterr().out)
        return {r["check"]: f"{r['result']}: {r['detail']}" for r in rows if r["result"] != "ok"}

    return run


def test_the_cpu_passes(cli):
    rows = json.loads(cli("check", "--device=cpu", "--json"))
    assert [row["result"] for row in rows] == ["ok"] * 8
    assert torch.__version__ in rows[0]["detail"]


@pytest.mark.parametrize("fault", [frozen_rate, stale_batch])
def test_a_faulty_step_fails(simulated, monkeypatch, only, fault):
    plant(monkeypatch, fault)
    failed = only("_step", status=1)
    assert len(failed) == 5 and all("is off by" in detail for detail in failed.values())


def slightly_wrong_on_the_card(monkeypatch, owner, method):
    real = getattr(owner, method)

    def wrong(*arguments):
        result = real(*arguments)
        return 1.01 * result if result.is_cuda else result

    monkeypatch.setattr(owner, method, wrong)


@pytest.mark.parametrize(
    ("kind", "owner", "method"),
    [
        ("_estimators", Ridge, "estimate"),
        ("_rank_deficient", Ridge, "estimate"),
        ("_probes", Unembed, "forward"),
    ],
)
def test_a_card_that_is_a_hundredth_off_fails(simulated, monkeypatch, only, kind, owner, method):
    slightly_wrong_on_the_card(monkeypatch, owner, method)
    (detail,) = only(kind, status=1).values()
    assert "is off by" in detail


def test_a_resume_that_forgets_the_optimiser_fails(monkeypatch, only):
    def forgetful(trainer, state, *rest, real=Trainer.restore):
        real(trainer, {k: 0 * v if k.startswith("adam") else v for k, v in state.items()}, *rest)

    monkeypatch.setattr(Trainer, "restore", forgetful)
    assert "is off by" in only("_resume", status=1)["resume"]


def test_a_check_that_raises_fails_alone(monkeypatch, only):
    monkeypatch.setattr(check, "load", mock.Mock(side_effect=RuntimeError("no kernel\nimage")))
    assert only("_probes", status=1) == {"probes": "FAILED: RuntimeError: no kernel."}


def test_a_machine_that_cannot_compile_still_passes(simulated, only):
    with mock.patch.object(torch, "compile", side_effect=RuntimeError("no Triton")):
        rows = only("_step", status=0)
    assert list(rows) == ["step, compiled", "step of 2 models, compiled"]
    assert all(detail.startswith("skipped") and "no Triton" in detail for detail in rows.values())
