"""A user's model and optimiser, with all the state that could get lost in a resume."""

import torch
from torch import nn

from mechicl.model import Blueprint
from mechicl.tasks import SymbolTask
from mechicl.training import Optimizer


class Network(nn.Module):
    gain = 1.0

    def __init__(self, task, width):
        super().__init__()
        if isinstance(task, SymbolTask):
            self.read_in = nn.Embedding(task.symbols, width)
        else:
            self.read_in = nn.Linear(task.layout.width, width)
        self.hidden = nn.Linear(width, width)
        self.unused = nn.Linear(width, width)
        self.frozen = nn.Parameter(torch.ones(width), requires_grad=False)
        self.norm, self.dropout = nn.BatchNorm1d(width), nn.Dropout(0.2)
        self.read_out = nn.Linear(width, task.y_dim)
        self.register_buffer("mask", torch.tensor(-torch.inf))

    def forward(self, tokens):
        summed = self.hidden(self.read_in(tokens)).tanh().cumsum(1) * self.frozen
        return self.gain * self.read_out(self.dropout(self.norm(summed.mT).mT))


class RunningSum(Blueprint):
    width: int = 8

    def build(self, task):
        return Network(task, self.width)


class _Jitter(torch.optim.Optimizer):
    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            group["steps"] += 1
            for weight in (each for each in group["params"] if each.grad is not None):
                state = self.state[weight]
                if not state:
                    state.update(votes=torch.zeros_like(weight, dtype=torch.int64), how="sign")
                state["votes"] = (state["votes"] + getattr(weight.grad, state["how"])().long()) >> 1
                noise = torch.randn_like(weight) / group["steps"]
                weight -= group["lr"] * (state["votes"] + weight.grad.sign() + noise)


class Jitter(Optimizer):
    def build(self, model, learning_rate):
        return _Jitter(model.parameters(), {"lr": learning_rate / 10, "steps": 0})
