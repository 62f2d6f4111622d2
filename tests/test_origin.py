"""What a loaded model says about itself."""

import shutil

import pytest
from conftest import TINY

import mechicl
from mechicl.store import fit, make_spec
from mechicl.tasks import Task

WIDE = TINY | {"task": "linear", "task.dim": 6, "steps": 120}


def trained_with_dims(folder, settings):
    """A run, and for each step the dimensions in which any batch so far was not zero."""
    reached = [0]
    sample = Task.sample

    def watched(task, batch, rng, **stage):
        prompts = sample(task, batch, rng, **stage)
        if stage:
            reached.append(max(reached[-1], int(prompts.xs.any(0).any(0).sum())))
        return prompts

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Task, "sample", watched)
        return fit(make_spec("lines", settings), folder, "cpu"), reached


@pytest.mark.parametrize(
    "curriculum",
    [{"dim": 1}, {"dim": 1, "error": 100, "patience": 0.55}, {"dim": 2, "every": 25}],
    ids=["timetable", "promoted", "every"],
)
def test_trained_dimensions_are_those_of_the_batches(tmp_path, curriculum):
    run, reached = trained_with_dims(tmp_path, WIDE | {"curriculum": curriculum})
    found = [run.model(step).origin.trained_dim for step in run.snapshots]
    assert found == [reached[step] for step in run.snapshots]
    assert len(set(found)) > 3


@pytest.mark.filterwarnings("ignore:In 30 steps")
def test_a_run_inherits_the_dimensions_of_its_parent(tmp_path):
    short = WIDE | {"steps": 30, "curriculum": {"dim": 2, "every": 20}}
    parent = fit(make_spec("lines", short), tmp_path / "parent", "cpu")
    again = short | {"start_from": parent.folder, "curriculum": {"dim": 1, "every": 8}}
    child = fit(make_spec("lines", again), tmp_path / "child", "cpu")
    assert [child.model(step).origin.trained_dim for step in (0, 1, 30)] == [3, 3, 4]
    task = child.spec.task
    assert child.model().origin.untrained(task) == "dimensions"
    assert child.model().origin.untrained(task, points=10) == "positions and dimensions"
    shutil.rmtree(parent.folder)
    assert child.model().origin.trained_dim == 6


def test_only_the_bundled_model_is_called_bundled(tiny_run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert mechicl.load("lines").origin.bundled
    shutil.copytree(tiny_run.folder, "lines")
    assert not mechicl.load("lines").origin.bundled
