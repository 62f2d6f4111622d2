"""The function that a predictor has made of a context."""

import torch
from einops import rearrange, repeat
from jaxtyping import Float
from torch import Tensor

from mechicl.predictor import Inputs, Labels, Predictor


def prediction_curve(
    predictor: Predictor, xs: Inputs, ys: Labels, grid: Float[Tensor, " grid"]
) -> Float[Tensor, "batch grid"]:
    """In one dimension, each prompt's last prediction with its last input moved along `grid`."""
    xs, ys = (
        repeat(values, "batch point 1 -> batch grid point 1", grid=len(grid)).clone()
        for values in (xs, ys)
    )
    xs[:, :, -1, 0] = grid
    last = torch.as_tensor(predictor.predict(xs.flatten(0, 1), ys.flatten(0, 1)))[:, -1, 0]
    return rearrange(last, "(batch grid) -> batch grid", grid=len(grid))
