"""Any object with `predict` can be scored beside a model: python examples/own_predictor.py"""

import torch

import mechicl


class LastLabel:
    """Predicts the label that it saw last."""

    def predict(self, xs, ys):
        return torch.cat([torch.zeros_like(ys[:, :1]), ys[:, :-1]], dim=1)


table = mechicl.evaluate(
    ["lines", LastLabel(), "least-squares"], ["in-distribution", "sorted"], by_length=False
)
print(table[["test", "predictor", "error", "low", "high"]])
