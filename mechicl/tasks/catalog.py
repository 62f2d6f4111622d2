"""The papers' tasks by name."""

from typing import Any

from mechicl.errors import look_up
from mechicl.tasks.regression import functions
from mechicl.tasks.regression.distributions import WORD_COUNT, HalfNormal, Holed, Words
from mechicl.tasks.regression.labels import Noisy, WordLabels
from mechicl.tasks.regression.priors import GaussianMixture, Mixture, Pool
from mechicl.tasks.regression.task import Task

_BINNED = WordLabels(shift=(100, 2000), scale=0.4)
CORNERS = ((5, 5, 5), (-5, 5, 5), (-5, 5, -5), (-5, -5, -5))

# An entry sets `dim` only where the task is defined in one dimension count.
TASKS: dict[str, dict[str, Any]] = {
    "lines": {"function": functions.Affine(), "dim": 1},
    "polynomial": {"function": functions.Polynomial(), "dim": 1},
    "linear": {"function": functions.Linear()},
    "noisy": {"function": functions.Linear(), "labels": Noisy(rescale=True)},
    "sparse": {"function": functions.Sparse()},
    "quadratic": {"function": functions.Quadratic()},
    "cubic": {"function": functions.Cubic()},
    "square-root": {"function": functions.SquareRoot(), "inputs": HalfNormal()},
    "linear-quadratic": {"function": functions.LinearQuadratic()},
    "relu-net": {"function": functions.ReluNet()},
    "sigmoid-net": {"function": functions.SigmoidNet()},
    "tree": {"function": functions.Tree()},
    "mixture": {
        "function": Mixture(of=(functions.Linear(), functions.Quadratic(), functions.ReluNet()))
    },
    "pool": {"function": Pool()},
    "gaussian-mixture": {
        "function": GaussianMixture(input_means=((0, 0, 0),) * 4, weight_means=CORNERS),
        "labels": Noisy(),
        "dim": 3,
    },
    "retrieval": {"function": functions.WordIndex(), "inputs": Words(), "labels": WordLabels()},
    "linear-retrieval": {"function": functions.Linear(), "labels": _BINNED},
    "quadratic-retrieval": {"function": functions.Quadratic(), "labels": _BINNED},
    "word-classification": {
        "function": functions.Classifier(),
        "inputs": Words(count=1000),
        "labels": WordLabels(shift=(WORD_COUNT, WORD_COUNT + 1)),
    },
}


def named_task(name: str, *, dim: int = 5, **changes: Any) -> Task:
    """A task from the catalog. `dim` applies unless the task has a dimension of its own."""
    return Task.parse({"dim": dim} | look_up("task", name, TASKS)).replace(**changes)


def renamed(task: Task, name: str) -> Task:
    """A task from the catalog at the size of `task`. One dimension is not carried over."""
    size = {"dim": task.dim} if task.dim > 1 else {}
    kept = task.coefficients.of if isinstance(task.coefficients, Holed) else task.coefficients
    return named_task(name, **size, points=task.points, order=task.order, coefficients=kept)
