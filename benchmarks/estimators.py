"""Classical baselines over all context lengths, against the usual loops."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

from benchmarks.timing import Row, command, seconds
from mechicl.estimators import GradientDescent, LeastSquares
from mechicl.tasks import named_task

PROMPTS, POINTS, DIM = 1280, 101, 20


def lstsq_loop(xs: Tensor, ys: Tensor) -> list[Tensor]:
    fits = (torch.linalg.lstsq(xs[:, :k], ys[:, :k]).solution for k in range(1, xs.shape[1]))
    return [xs[:, k : k + 1] @ weights for k, weights in enumerate(fits, 1)]


def module_loop(name: str, steps: int, xs: Tensor, ys: Tensor) -> None:
    """One prompt, at every fifth length."""
    xs = xs**2 if name == "quadratic" else xs
    for k in range(3, POINTS, 5):
        student: nn.Module = nn.Linear(DIM, 1, bias=False)
        if name == "relu-net":
            student = nn.Sequential(nn.Linear(DIM, 100, False), nn.ReLU(), nn.Linear(100, 1, False))
        adam = torch.optim.Adam(student.parameters(), lr=5e-3)
        for _ in range(steps):
            adam.zero_grad()
            nn.functional.mse_loss(student(xs[:k]), ys[:k]).backward()
            adam.step()


def _least_squares_command(count: int, points: int, dim: int) -> float:
    keys = ("--task=linear", f"--set=task.points={points}", f"--set=task.dim={dim}")
    return command("eval", "least-squares", *keys, "--suite=in-distribution", "--prompts", count)[0]


def estimators(_: Path) -> Iterator[Row]:
    for count, points, dim in ((PROMPTS, POINTS, DIM), (5000, 41, 5), (64, 201, 50)):
        p = named_task("linear", dim=dim, points=points).prompts(count)
        ours = seconds(partial(LeastSquares().predict, p.xs, p.ys), 3, 1)
        peer = seconds(partial(lstsq_loop, p.xs, p.ys), 3)
        work = f"least squares, {count:,} x {points}, d = {dim}"
        shell = _least_squares_command(count, points, dim)
        yield Row(work, ours, peer, "3x", "", shell, "import torch")
    for name in ("linear", "quadratic", "relu-net"):
        task = named_task(name, dim=DIM, points=POINTS)
        p, fitted = task.prompts(PROMPTS), GradientDescent(function=task.function)
        sample = seconds(partial(module_loop, name, fitted.settings.steps, p.xs[0], p.ys[0]), 3, 1)
        ours = seconds(partial(fitted.predict, p.xs, p.ys))
        yield Row(f"gradient descent, {name}", ours, sample * 5 * PROMPTS, "8x", "peer sampled")
