import errno
import itertools
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from unittest import mock

import pytest
from conftest import TINY, tiny_flags

import mechicl
from mechicl import Run, UserError, make_spec
from mechicl.fitting import fit
from mechicl.store.formats import FORMAT
from mechicl.store.reuse import existing_run
from mechicl.store.writer import sole_writer
from mechicl.training import Trainer


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != ".lock")
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def results(folder):
    """All but the manifest, which lists each process that took part."""
    return {name: data for name, data in contents(folder).items() if name != "run.json"}


@pytest.fixture
def copy(tiny_run, tmp_path):
    return shutil.copytree(tiny_run.folder, tmp_path / "copy")


@pytest.mark.parametrize("recipe", ["fast", "paper"])
def test_ctrl_c_saves_and_resumes_bit_identically(tmp_path, recipe):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    spec = make_spec("linear", TINY | {"recipe": recipe, "curriculum": {"dim": 1, "error": 5}})
    whole = fit(spec, tmp_path / "whole", "cpu")
    for stop in (3, 37):

        def interrupt(status, stop=stop):
            if status.step == stop:
                signal.raise_signal(signal.SIGINT)

        with pytest.raises(KeyboardInterrupt):
            fit(spec, tmp_path / "broken", "cpu", interrupt)
        assert Run(tmp_path / "broken").step == stop
    with pytest.raises(UserError, match="unfinished"):
        mechicl.load(tmp_path / "broken")
    assert results(fit(spec, tmp_path / "broken", "cpu").folder) == results(whole.folder)


def test_sigkill_mid_save_resumes_bit_identically(tmp_path):
    folder = tmp_path / "killed"
    command = [
        sys.executable,
        "-m",
        "mechicl",
        "train",
        "--no-report",
        "--device=cpu",
        f"--out={folder}",
    ]
    process = subprocess.Popen([*command, *tiny_flags(steps=200, checkpoint_every=1)])
    while not any(folder.glob("checkpoint-00000[3-9]*.partial")):
        assert process.poll() is None
        time.sleep(0.0005)
    process.kill()
    process.wait()
    assert not mechicl.open_run(folder).finished
    spec = make_spec("lines", TINY | {"steps": 200})
    assert results(fit(spec, folder, "cpu").folder) == results(
        fit(spec, tmp_path / "whole", "cpu").folder
    )


@pytest.mark.parametrize("failing_write", range(1, 11))
def test_a_full_disk_at_any_write_loses_nothing(tiny_run, tmp_path, monkeypatch, failing_write):
    writes = iter(range(1, 1000))

    def fsync(_):
        if next(writes) == failing_write:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(OSError, match="No space"):
        fit(tiny_run.spec, tmp_path, "cpu")
    assert results(fit(tiny_run.spec, tmp_path, "cpu").folder) == results(tiny_run.folder)


@pytest.mark.parametrize("operation", ["replace", "unlink"])
def test_a_stop_before_any_file_operation_leaves_no_trace(tmp_path, operation):
    spec = make_spec("lines", TINY | {"steps": 2, "model.layers": 1})
    expected, real = results(fit(spec, tmp_path / "whole", "cpu").folder), getattr(os, operation)
    for allowed in itertools.count():
        calls = itertools.count()

        def dying(*arguments, allowed=allowed, calls=calls):
            if next(calls) >= allowed:
                raise SystemExit
            real(*arguments)

        with mock.patch.object(os, operation, dying), suppress(SystemExit):
            fit(spec, tmp_path / str(allowed), "cpu")
            break
        assert results(fit(spec, tmp_path / str(allowed), "cpu").folder) == expected
    assert allowed > 8


def test_a_finished_run_is_not_trained_again(tiny_run, copy):
    (copy / "metrics-0000002 copy.json").write_text("[]")
    before = contents(copy)
    fit(tiny_run.spec.replace(checkpoint_every=7), copy, "cpu", lambda _: pytest.fail("trained"))
    assert contents(copy) == before


def test_looking_for_a_run_changes_nothing(tiny_run, copy):
    (copy / "checkpoint-0000040.safetensors").write_text("left by a kill")
    before = contents(copy)
    assert existing_run(tiny_run.spec, copy).finished
    assert contents(copy) == before


@pytest.mark.parametrize("snapshots", [1, 12])
def test_a_run_that_failed_before_its_first_step_gives_way(cli, tmp_path, snapshots):
    train = ["train", "--no-report", "--device=cpu"]
    with mock.patch.object(Trainer, "update", side_effect=MemoryError):
        assert "smaller" in cli(*train, *tiny_flags(batch_size=64), "--out=run", status=2)
    assert Run("run").step == 0
    for folder in ("run", "fresh"):
        cli(*train, *tiny_flags(steps=3, snapshots=snapshots), f"--out={folder}")
    assert contents(tmp_path / "run") == contents(tmp_path / "fresh")


def test_one_saved_step_keeps_another_spec_out(tmp_path):
    spec = make_spec("lines", TINY)
    with pytest.raises(ZeroDivisionError):
        fit(spec, tmp_path, "cpu", lambda status: 1 / (2 - status.step))
    with pytest.raises(UserError, match="different spec"):
        fit(spec.replace(batch_size=4), tmp_path, "cpu")


def test_a_longer_run_starts_from_the_weights_and_sees_new_data(tiny_run, tmp_path):
    run = mechicl.train("lines", tmp_path, TINY, start_from=str(tiny_run.folder))
    assert run.model(step=0).W_in.equal(tiny_run.model().W_in)
    assert run.record["first_batch"] == tiny_run.step
    with pytest.raises(UserError, match=r"same model\.heads"):
        mechicl.train(
            "lines", tmp_path / "b", TINY | {"model.heads": 2}, start_from=str(tiny_run.folder)
        )


def test_refusals_overwrite_nothing(tiny_run, copy, tmp_path, monkeypatch):
    monkeypatch.setattr("mechicl.files.LOCK_WAIT_SECONDS", 0)
    before = contents(copy)
    with pytest.raises(UserError, match="seed is 0 there and 1 here"):
        fit(tiny_run.spec.replace(seed=1), copy)
    with pytest.raises(UserError, match="holds other files"):
        fit(tiny_run.spec, tmp_path)
    with sole_writer(tmp_path / "busy"), pytest.raises(UserError, match="Another process"):
        fit(tiny_run.spec, tmp_path / "busy")
    with pytest.raises(UserError, match="GiB of memory"):
        fit(make_spec("lines", {"batch_size": 10**9}), tmp_path / "huge")
    assert not (tmp_path / "huge").exists()
    assert contents(copy) == before


@pytest.mark.parametrize("damage", ["truncate", "flip", "delete"])
def test_damage_to_any_file_is_refused(tiny_run, copy, damage):
    for name, data in contents(copy).items():
        middle = data.index(b"0", len(data) // 2)
        if damage == "delete":
            (copy / name).unlink()
        else:
            rest = b"" if damage == "truncate" else b"1" + data[middle + 1 :]
            (copy / name).write_bytes(data[:middle] + rest)
        before = contents(copy)
        for use in (lambda: mechicl.load(copy), lambda: fit(tiny_run.spec, copy)):
            with pytest.raises(UserError, match="damaged"):
                use()
        assert contents(copy) == before
        (copy / name).write_bytes(data)


def test_an_intact_snapshot_outlives_damage_to_another(tiny_run, copy):
    (copy / "snapshots/step-0000000.safetensors").unlink()
    assert mechicl.load(copy, step=60).W_in.equal(tiny_run.model().W_in)


def test_a_snapshot_can_be_named(cli, tiny_run):
    name = f"{tiny_run.folder}@12"
    assert mechicl.load(name).W_in.equal(tiny_run.model(12).W_in)
    rows = json.loads(cli("eval", name, "--suite=sorted", "--prompts=4", "--json"))
    assert {row["predictor"] for row in rows} == {name}


def test_a_newer_format_is_refused(copy):
    (copy / "run.json").write_text(json.dumps({"format": FORMAT + 1}))
    with pytest.raises(UserError, match="Upgrade mechicl"):
        mechicl.load(copy)


@pytest.mark.parametrize("recipe", ["fast", "paper"])
def test_divergence_keeps_the_last_good_checkpoint(tmp_path, recipe):
    with pytest.raises(UserError, match=r"diverged.*last good checkpoint"):
        mechicl.train("lines", tmp_path, TINY, recipe=recipe, learning_rate=1e6)
    run = mechicl.open_run(tmp_path)
    assert not run.finished
    assert run.model(run.snapshots[-1]).W_in.isfinite().all()


def test_a_run_records_how_it_was_made(tiny_run):
    assert {path.suffix for path in tiny_run.folder.rglob("[!.]*.*")} == {".json", ".safetensors"}
    assert tiny_run.snapshots == [0, 1, 2, 3, 5, 8, 12, 18, 26, 40, 60]
    assert tiny_run.metrics["step"].tolist() == [1, 25, 50, 60]
    assert {"device", "torch", "mechicl", "transformer-lens"} <= tiny_run.record["environments"][
        0
    ].keys()
