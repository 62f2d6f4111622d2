"""A function class of your own.

mechicl train --plugin examples/sinusoids.py --set task.function=sinusoid --out runs/sinusoid
mechicl eval runs/sinusoid --plugin examples/sinusoids.py
"""

import torch

from mechicl.tasks import FunctionClass


class Sinusoid(FunctionClass):
    """a·sin(frequency · w·x)."""

    frequency: float = 1.0

    def shapes(self, dim):
        return {"a": (1,), "w": (dim,)}

    def apply(self, xs, parameters):
        phase = torch.einsum("bpd,bd->bp", xs, parameters["w"])
        return parameters["a"] * torch.sin(self.frequency * phase)
