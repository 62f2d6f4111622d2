"""The fixed prompts behind Naim et al.'s tables, and the rows that they published."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from mechicl.tasks.prompts import Prompts
from mechicl.tasks.regression.distributions import Normal, Uniform
from mechicl.tasks.shifts import Protocol, Suite, Test
from mechicl.tasks.task import Task

SIGMAS = range(1, 11)
FUNCTIONS, PROMPTS, POINTS = 100, 64, 40
_FUNCTIONS_AT_ONCE = 10

# Table 2: trained on N(0, 1), tested with N(0, 1) inputs. By (layers, heads, width).
TABLE_2 = {
    (1, 1, 64): (0.1, 0.8, 5.1, 13.1, 26.9, 39.7, 53.0, 84.8, 120.0, 153.2),
    (1, 2, 64): (0.1, 0.8, 5.3, 14.4, 29.8, 41.1, 55.0, 93.8, 120.4, 159.2),
    (1, 4, 64): (0.0, 0.2, 2.7, 8.7, 19.9, 32.0, 42.8, 64.5, 92.3, 131.2),
    (2, 1, 64): (0.0, 0.1, 2.0, 4.9, 13.7, 27.0, 36.1, 64.9, 99.0, 134.0),
    (2, 2, 64): (0.0, 0.0, 1.6, 3.2, 9.3, 25.5, 32.0, 61.1, 92.9, 127.8),
    (2, 4, 64): (0.0, 0.0, 0.9, 2.6, 7.5, 19.3, 27.3, 51.8, 90.2, 119.4),
    (3, 1, 64): (0.0, 0.0, 0.9, 3.0, 8.2, 16.8, 24.4, 48.4, 76.7, 113.2),
    (3, 2, 64): (0.0, 0.0, 0.7, 2.3, 6.5, 15.9, 22.5, 43.1, 74.0, 102.5),
    (3, 4, 64): (0.0, 0.0, 0.6, 1.9, 5.5, 13.8, 20.4, 42.2, 70.3, 100.4),
    (6, 4, 64): (0.0, 0.0, 0.5, 1.6, 4.6, 11.6, 16.8, 33.7, 58.3, 87.9),
    (12, 8, 256): (0.0, 0.0, 0.3, 1.1, 2.9, 7.9, 11.9, 28.3, 46.9, 73.5),
}


def _seeded(seed: int) -> torch.Generator:
    return torch.Generator().manual_seed(seed)


@cache
def _inputs(uniform: bool) -> Float[Tensor, "prompt point"]:
    """Input (i, j) is the first draw after seeding with 100i + 10j, so many of them repeat."""

    def draw(rng: torch.Generator) -> Tensor:
        return 2 * torch.rand(1, generator=rng) - 1 if uniform else torch.randn(1, generator=rng)

    draws = [draw(_seeded(100 * i + 10 * j)) for i in range(PROMPTS) for j in range(POINTS)]
    return torch.cat(draws).reshape(PROMPTS, POINTS)


@dataclass(frozen=True)
class NaimTest(Test):
    """100 lines on the same `group` input sequences. The count and the seed are the paper's."""

    uniform: bool = False
    ascending: bool = False

    @property
    def first(self) -> int:
        return 2

    def blocks(self, count: int, seed: int) -> Iterator[Prompts]:
        sigma = self.columns["sigma"]
        inputs = _inputs(self.uniform)[: self.group]
        if self.ascending:
            inputs = inputs.sort().values
        lines = sigma * torch.randn(2 * FUNCTIONS, generator=_seeded(sigma)).reshape(2, -1, 1, 1)
        for slopes, intercepts in lines.split(_FUNCTIONS_AT_ONCE, dim=1):
            ys = (slopes * inputs + intercepts).reshape(-1, POINTS, 1)
            yield Prompts(inputs.repeat(len(slopes), 1)[..., None], ys, ys)


def coefficient_shift(
    *, uniform: bool = False, ascending: bool = False, sequences: int = PROMPTS
) -> list[Test]:
    task = Task().replace(
        points=POINTS,
        inputs=Uniform() if uniform else Normal(),
        order="ascending" if ascending else "random",
    )
    return [
        NaimTest(
            f"σ = {sigma}",
            task.replace(coefficients=Normal(std=sigma)),
            {"sigma": sigma},
            group=sequences,
            uniform=uniform,
            ascending=ascending,
        )
        for sigma in SIGMAS
    ]


def _table_2_row(task: Task, shape: Mapping[str, Any]) -> tuple[float, ...]:
    size = {"layers": 3, "heads": 4, "width": 64} | dict(shape)
    return TABLE_2.get(tuple(size.values()), ()) if task == Task() else ()  # type: ignore[arg-type]


_PROTOCOL = Protocol(
    "Naim et al.",
    "sigma",
    "σ of the coefficients",
    "Squared error from the third point on, for lines with N(0, σ²) coefficients.",
    Task,
    pictured={"f(x) = 10x": lambda x: 10 * x},
)


def _suite(summary: str, protocol: Protocol = _PROTOCOL, **options: bool) -> Suite:
    def build(task: Task, _: int) -> list[Test]:
        return coefficient_shift(**options) if task.dim == 1 else []

    return Suite(summary, build, "one input dimension", protocol)


NAIM_SUITES = {
    "coefficient-shift": _suite(
        "Naim et al.'s Tables 2 and 4", replace(_PROTOCOL, published=_table_2_row)
    ),
    "coefficient-shift-uniform": _suite("Naim et al.'s Tables 1 and 3", uniform=True),
    "coefficient-shift-sorted": _suite("Table 1's sorted rows", uniform=True, ascending=True),
}
