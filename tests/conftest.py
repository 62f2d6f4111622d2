import sys

import pytest
import torch

from mechicl.cli import main
from mechicl.model import Architecture, Transformer
from mechicl.tasks import named_task

TINY = {"steps": 60, "batch_size": 8, "task.points": 9, "model.layers": 2, "model.width": 16}


def random_model(task=None, seed=0, **shape):
    """No weight is left at 0 or 1, where a forgotten bias or gain would go unseen."""
    task = task or named_task("linear", dim=3, points=7)
    model = Transformer(Architecture(**{"layers": 2, "heads": 2, "width": 16} | shape), task)
    rng = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for weight in model.parameters():
            weight += 0.2 * torch.randn(weight.shape, generator=rng)
    return model


def tiny_flags(**changes):
    return [f"--set={key}={value}" for key, value in (TINY | changes).items()]


@pytest.fixture
def model():
    return random_model()


@pytest.fixture(scope="session")
def tiny_run(tmp_path_factory):
    from mechicl import train

    return train("lines", tmp_path_factory.mktemp("runs") / "tiny", TINY, device="cpu")


@pytest.fixture
def cli(monkeypatch, capsys, tmp_path):
    """Run a command in-process in an empty folder. Returns stdout, or stderr if it fails."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments, status=0):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["mechicl", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_:
            main()
        out, err = capsys.readouterr()
        assert (exit_.value.code or 0) == status, err
        return err if status else out

    return run
