"""Runs written in each released format. They are never rewritten: every release must open them."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import mechicl
from mechicl.fitting import fit
from mechicl.store.run import FORMAT
from mechicl.store.stream import training_batches

FOLDERS = [Path(__file__).parent / f"data/format-{number}" for number in range(1, FORMAT + 1)]
pytestmark = pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)


def recorded(folder, key):
    return torch.tensor(json.loads((folder / "expected.json").read_text())[key])


def test_every_snapshot_predicts_as_it_did(folder):
    run = mechicl.open_run(folder / "finished")
    xs, ys = recorded(folder, "xs"), recorded(folder, "ys")
    predictions = torch.stack([run.model(step).predict(xs, ys) for step in run.snapshots])
    assert_close(predictions, recorded(folder, "predictions"), atol=1e-5, rtol=1e-4)
    assert run.metrics["step"].tolist() == [1, 25, 40]


def test_its_training_data_is_drawn_again(folder):
    last = next(training_batches(mechicl.open_run(folder / "finished")))
    assert_close(last.ys, recorded(folder, "last_batch"))


def test_an_unfinished_run_resumes(folder, tmp_path):
    run = mechicl.open_run(shutil.copytree(folder / "unfinished", tmp_path / "run"))
    resumed, whole = fit(run.spec, run.folder, "cpu").model(), mechicl.load(folder / "finished")
    # Processors round differently, but a lost optimiser state would show as much more.
    moved = (whole.W_in - run.model(run.snapshots[-1]).W_in).norm()
    assert (resumed.W_in - whole.W_in).norm() < 0.05 * moved
