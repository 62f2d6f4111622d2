"""A task on symbols for tests of models."""

import torch

from mechicl.tasks import SymbolTask


class Counting(SymbolTask):
    """Each symbol is one or two more than the last."""

    def sequences(self, batch, length, rng):
        steps = torch.randint(1, 3, (batch, length), generator=rng, device=rng.device)
        return steps.cumsum(1) % self.symbols
