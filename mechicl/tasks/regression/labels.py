"""Label maps, from a function's output to the label that a prompt shows."""

from math import sqrt
from typing import Self, TypeAlias

from pydantic import PositiveFloat, SerializeAsAny, model_validator
from torch import Generator

from mechicl.errors import UserError
from mechicl.predictor import Labels
from mechicl.tasks.regression.distributions import WORD_COUNT, integers, normal, word_table
from mechicl.tasks.regression.functions import Outputs
from mechicl.values import Variant


class LabelMap(Variant):
    def sample(self, outputs: Outputs, dim: int, rng: Generator) -> Labels:
        raise NotImplementedError


AnyLabelMap: TypeAlias = SerializeAsAny[LabelMap]


class Exact(LabelMap):
    def sample(self, outputs: Outputs, dim: int, rng: Generator) -> Labels:
        return outputs[..., None]


class Noisy(LabelMap):
    """Added Gaussian noise. `rescale` brings a linear function's labels back to variance dim."""

    std: PositiveFloat = 1.0
    rescale: bool = False

    def factor(self, dim: int) -> float:
        # Garg et al. divide by the batch's own spread, which ties a label to other prompts.
        return sqrt(dim / (dim + self.std**2)) if self.rescale else 1.0

    def sample(self, outputs: Outputs, dim: int, rng: Generator) -> Labels:
        return (self.factor(dim) * (outputs + self.std * normal(outputs.shape, rng)))[..., None]


class WordLabels(LabelMap):
    """Row floor(scale * output) + s of the word table, modulo its size.

    The shift s is drawn for each prompt from the half-open range `shift`.
    """

    shift: tuple[int, int] = (50, 450)
    scale: float = 1.0

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if not -(2**31) <= self.shift[0] < self.shift[1] <= 2**31:
            raise UserError(f"shift must be [low, high) with low < high, got {list(self.shift)}.")
        return self

    def sample(self, outputs: Outputs, dim: int, rng: Generator) -> Labels:
        shift = integers(*self.shift, (len(outputs), 1), rng)
        rows = ((self.scale * outputs).floor().long() + shift) % WORD_COUNT
        return word_table(dim, outputs.device)[rows]
