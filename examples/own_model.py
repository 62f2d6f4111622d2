"""A model of your own: mechicl train --plugin examples/own_model.py --set model=lstm"""

from pydantic import PositiveInt
from torch import nn
from transformer_lens.hook_points import HookPoint

from mechicl.model import Blueprint


class Layer(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.lstm = nn.LSTM(width, width, batch_first=True)
        self.hook_resid_post = HookPoint()  # this name, inside `blocks`, makes the site L0.resid

    def forward(self, stream):
        return self.hook_resid_post(stream + self.lstm(stream)[0])


class Network(nn.Module):
    def __init__(self, inputs, width, layers, outputs):
        super().__init__()
        self.embed = nn.Linear(inputs, width)
        self.blocks = nn.Sequential(*(Layer(width) for _ in range(layers)))
        self.unembed = nn.Linear(width, outputs)

    def forward(self, tokens):
        return self.unembed(self.blocks(self.embed(tokens)))


class Lstm(Blueprint):
    """LSTM layers, each of which adds to a residual stream."""

    width: PositiveInt = 64
    layers: PositiveInt = 2

    def build(self, task):
        return Network(task.layout.width, self.width, self.layers, task.y_dim)
