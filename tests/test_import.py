import pytest
import torch
from garg_checkpoint import configure, save_checkpoint
from torch.testing import assert_close

import mechicl


@pytest.fixture
def theirs(tmp_path):
    return save_checkpoint(tmp_path / "garg")


@pytest.mark.parametrize(
    ("flags", "trained"), [([], 9), (["--step=100"], 5), (["--set=task=retrieval"], 9)]
)
def test_predictions_match_hugging_face(cli, theirs, flags, trained):
    cli("import", "garg", "--out", "run", *flags)
    model = mechicl.load("run")
    p = model.task.prompts(5)
    assert_close(model.predict(p.xs, p.ys), theirs(p.xs, p.ys), atol=1e-5, rtol=1e-5)
    assert model.origin.trained_points == trained
    assert model.task.has_word_labels or model.task.function.active == 2
    assert "already holds" in cli("import", "garg", "--out", "run", status=2)


class Payload:
    def __reduce__(self):
        return open, ("executed", "w")


def test_only_tensors_are_loaded(cli, theirs, tmp_path):
    torch.save({"model_state_dict": Payload()}, "garg/state.pt")
    assert "other than tensors" in cli("import", "garg", "--out", "run", status=2)
    assert [path.name for path in tmp_path.iterdir()] == ["garg"]


def test_an_unknown_task_is_not_guessed(cli, theirs, tmp_path):
    configure(tmp_path / "garg", "word_mapping", {})
    assert "--set task=" in cli("import", "garg", "--out", "run", status=2)


def test_weights_that_are_not_finite_are_refused(cli, theirs):
    weights = theirs.state_dict() | {"_read_out.bias": torch.tensor([torch.nan])}
    torch.save(weights, "garg/model_100.pt")
    assert "not finite" in cli("import", "garg", "--out=run", "--step=100", status=2)
