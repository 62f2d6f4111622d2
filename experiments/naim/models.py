"""Naim et al.'s models, and the distributions that they are trained on."""

from mechicl.experiments.scales import Scale
from mechicl.tasks import Bimodal, Normal, Uniform
from mechicl.training import RunSpec

SIZES = {"3L4AH": (3, 4, 64), "6L4AH": (6, 4, 64), "12L8AH": (12, 8, 256)}
DISTRIBUTIONS = {"N": Normal(), "B": Bimodal(), "U": Uniform(low=-5, high=5), "U1": Uniform()}
DEVIATIONS = "On a laptop, 12L8AH has 8 layers of width 64, and 32AH has 16 heads of width 4."


def model(
    scale: Scale, size: tuple[int, int, int], on: str = "N", blocks: str = "full", seeds: int = 1
) -> list[RunSpec]:
    drawn = {"task.coefficients": DISTRIBUTIONS[on], "task.inputs": DISTRIBUTIONS[on]}
    return scale.lines(*size, drawn | {"model.blocks": blocks}, seeds)
