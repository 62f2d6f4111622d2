"""An optimiser of your own, whose runs resume exactly.

mechicl train --plugin examples/own_optimizer.py --set optimizer=rms-prop --set learning_rate=1e-3
"""

import torch

from mechicl.training import Optimizer


class RmsProp(Optimizer):
    alpha: float = 0.99  # fields become keys, such as optimizer.alpha

    def build(self, model, learning_rate):
        return torch.optim.RMSprop(model.parameters(), lr=learning_rate, alpha=self.alpha)
