"""The Task: a frozen description that samples prompts."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, Self

import torch
from pydantic import Field, model_validator
from torch import Generator

from mechicl.errors import UserError
from mechicl.hardware import full_precision
from mechicl.predictor import Inputs, Labels
from mechicl.progress import tracked
from mechicl.seeding import Stream, generator
from mechicl.tasks.regression.distributions import AnyDistribution, Normal, Scaled, Words
from mechicl.tasks.regression.functions import (
    Affine,
    AnyFunction,
    FunctionClass,
    Parameters,
    WordIndex,
)
from mechicl.tasks.regression.labels import AnyLabelMap, Exact, WordLabels
from mechicl.tasks.regression.priors import GaussianMixture, Pool
from mechicl.tasks.regression.queries import QUERY_RULES, QueryKind
from mechicl.values import Value

MAX_POINTS = 4096
MAX_PROMPTS = 10**7
# Prompts are drawn this many at a time, or fewer where their inputs would pass so many numbers.
BLOCK, BLOCK_NUMBERS = 256, 2**24


@dataclass(frozen=True)
class Prompts:
    """`targets` are the labels to predict: at `queries` where there are any, else `ys` itself."""

    xs: Inputs
    ys: Labels
    targets: Labels
    queries: Inputs | None = None
    parameters: Parameters = field(default_factory=dict)

    @staticmethod
    def join(blocks: Sequence["Prompts"]) -> "Prompts":
        queries = [block.queries for block in blocks if block.queries is not None]
        return Prompts(
            torch.cat([block.xs for block in blocks]),
            torch.cat([block.ys for block in blocks]),
            torch.cat([block.targets for block in blocks]),
            torch.cat(queries) if queries else None,
            {key: torch.cat([b.parameters[key] for b in blocks]) for key in blocks[0].parameters},
        )

    def __getitem__(self, rows: slice) -> "Prompts":
        return Prompts(
            self.xs[rows],
            self.ys[rows],
            self.targets[rows],
            None if self.queries is None else self.queries[rows],
            {name: values[rows] for name, values in self.parameters.items()},
        )


class Task(Value):
    """A distribution over prompts (x₀, y₀, x₁, y₁, ...). The default is lines, y = ax + b.

    A distribution shift is another Task: `task.replace(coefficients=Normal(std=3))`.
    """

    function: AnyFunction = Affine()
    dim: Annotated[int, Field(ge=1, le=1024)] = 1
    points: Annotated[int, Field(ge=1, le=MAX_POINTS)] = 41
    coefficients: AnyDistribution = Normal()
    inputs: AnyDistribution = Normal()
    labels: AnyLabelMap = Exact()
    order: Literal["random", "ascending"] = "random"
    query: Literal["next"] | QueryKind = "next"

    @model_validator(mode="after")
    def _check_query(self) -> Self:
        if self.query == "orthogonal" and self.points > self.dim:
            raise UserError("An orthogonal query exists only while points <= dim.")
        return self

    def replace(self, **changes: Any) -> Self:
        changed = super().replace(**changes)
        return changed if {"function", "inputs"} <= changes.keys() else changed.following(self)

    def following(self, before: "Task") -> Self:
        """Retrieval counts its words in two places. If one changed since `before`, both do."""
        counts, earlier = self._word_counts(), before._word_counts() or {Words().count}
        new = counts - earlier
        if len(counts) == 2 and len(new) == len(earlier) == 1:
            count = new.pop()
            return self.replace(function=WordIndex(count=count), inputs=Words(count=count))
        return self

    def _word_counts(self) -> set[int]:
        if isinstance(self.function, WordIndex) and isinstance(self.inputs, Words):
            return {self.function.count, self.inputs.count}
        return set()

    @property
    def base_function(self) -> FunctionClass:
        """The function class, seen through a finite pool."""
        return self.function.of if isinstance(self.function, Pool) else self.function

    @property
    def has_word_labels(self) -> bool:
        return isinstance(self.labels, WordLabels)

    @property
    def y_dim(self) -> int:
        return self.dim if self.has_word_labels else 1

    @property
    def error_scale(self) -> float:
        """The papers' normaliser for squared error, which is first averaged over a label."""
        return 1.0 if self.has_word_labels else self.function.error_scale(self.dim)

    def widened(self, factor: float) -> "Task":
        """The task with its coefficients scaled."""
        if isinstance(prior := self.function, GaussianMixture):
            means = [[factor * value for value in row] for row in prior.weight_means]
            return self.replace(
                function=prior.replace(weight_means=means, weight_std=factor * prior.weight_std)
            )
        return self.replace(coefficients=Scaled(of=self.coefficients, factor=factor))

    def with_inputs_scaled(self, factor: float) -> "Task":
        """The task with its inputs scaled, and with them any means that its function gives them."""
        function = self.function
        if isinstance(function, GaussianMixture):
            means = [[factor * value for value in row] for row in function.input_means]
            function = function.replace(input_means=means, mean_std=factor * function.mean_std)
        return self.replace(function=function, inputs=Scaled(of=self.inputs, factor=factor))

    def draws_like(self, other: "Task") -> bool:
        """Whether both give the same prompts, however they are described."""
        if (self.points, self.dim, self.query) != (other.points, other.dim, other.query):
            return False
        ours, theirs = (
            task.sample(16, generator(Stream.FIXED, "task sample")) for task in (self, other)
        )
        return ours.xs.equal(theirs.xs) and ours.ys.equal(theirs.ys)

    def fingerprint(self) -> list[float]:
        """A few labels that stand for the task's code, which its fields cannot describe."""
        ys = self.sample(8, generator(Stream.FIXED, "task sample")).ys
        if not ys.isfinite().all():
            raise UserError("The task gives labels that are not finite.")
        return ys[:, -1, 0].tolist()

    @property
    def uses_coefficients(self) -> bool:
        moved = self.replace(coefficients=Scaled(of=self.coefficients, factor=-3, offset=1))
        return not moved.draws_like(self)

    def describe(self) -> str:
        labels = "" if isinstance(self.labels, Exact) else f" with {self.labels.kind}"
        return f"{self.function.kind}{labels}, dim {self.dim}, {self.points} points"

    @full_precision()
    def sample(
        self, batch: int, rng: Generator, *, points: int | None = None, dim: int | None = None
    ) -> Prompts:
        """Draw on the generator's device. A curriculum passes fewer `points` and active `dim`s."""
        points = points or self.points
        parameters = self.function.sample(batch, self.dim, self.coefficients, rng)
        xs = self.function.place(self.inputs.sample((batch, points, self.dim), rng), parameters)
        if dim is not None and dim < self.dim:
            xs = xs * (torch.arange(self.dim, device=xs.device) < dim)
        if self.order == "ascending":
            xs = xs.take_along_dim(xs[..., :1].argsort(dim=1, stable=True), dim=1)
        if self.query == "next":
            ys = self._label(xs, parameters, rng)
            return Prompts(xs, ys, ys, parameters=parameters)
        xs, queries = QUERY_RULES[self.query](xs, rng)
        ys, targets = self._label(torch.cat([xs, queries], 1), parameters, rng).split(points, 1)
        return Prompts(xs, ys, targets, queries, parameters)

    @full_precision()
    def relabel(self, xs: Inputs, rng: Generator) -> Labels:
        """Labels for the same inputs under freshly drawn functions."""
        return self._label(xs, self.function.sample(len(xs), self.dim, self.coefficients, rng), rng)

    def _label(self, xs: Inputs, parameters: Parameters, rng: Generator) -> Labels:
        outputs = self.function.outputs(xs, parameters)
        if outputs.shape != xs.shape[:2]:
            raise UserError(
                f"{self.function.kind}: apply must return one number for each point, of shape "
                f"{list(xs.shape[:2])}, and it returned {list(outputs.shape)}."
            )
        return self.labels.sample(outputs, self.dim, rng)

    def blocks(self, count: int, seed: int = 0, stream: Stream = Stream.TEST) -> Iterator[Prompts]:
        """`count` held-out prompts, a few at a time. Prompt i is the same for every count."""
        if not 1 <= count <= MAX_PROMPTS:
            raise UserError(f"The number of prompts must be from 1 to {MAX_PROMPTS:,}: {count}.")
        size = min(BLOCK, BLOCK_NUMBERS // (self.points * self.dim))
        for index, start in enumerate(tracked("Batches", range(0, count, size))):
            yield self.sample(size, generator(stream, seed, index))[: count - start]

    def prompts(self, count: int, seed: int = 0, stream: Stream = Stream.TEST) -> Prompts:
        """`count` held-out prompts at once, drawn on the CPU so that all devices see the same."""
        return Prompts.join(list(self.blocks(count, seed, stream)))
