"""The one place that knows that x_i is token 2i and y_i is token 2i + 1."""

from typing import Literal, TypeAlias

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from torch.nn.functional import pad

from mechicl.predictor import Inputs, Labels

Tokens: TypeAlias = Float[Tensor, "batch pos token_dim"]
# The position that each token takes. Queries come after a prompt's tokens and share its positions.
Places: TypeAlias = Int[Tensor, " pos"]

X_TOKENS = slice(0, None, 2)
Y_TOKENS = slice(1, None, 2)
ALL_TOKENS = slice(None)
TokenKind: TypeAlias = Literal["all", "x", "y"]
TOKEN_KINDS = {"all": ALL_TOKENS, "x": X_TOKENS, "y": Y_TOKENS}


def token_count(points: int) -> int:
    return 2 * points


def point_count(tokens: int) -> int:
    """The points that this many tokens begin, the last perhaps without its label."""
    return (tokens + 1) // 2


def interleave(at_x: Tensor, at_y: Tensor) -> Tensor:
    """Merge two [..., point, width] tensors into one in token order."""
    return torch.stack([at_x, at_y], dim=-2).flatten(-3, -2)


def to_tokens(xs: Inputs, ys: Labels) -> Tokens:
    """A scalar label sits in coordinate 0, padded with zeros to the width of an input."""
    return interleave(xs, pad(ys, (0, xs.shape[-1] - ys.shape[-1])))


def with_queries(tokens: Tokens, queries: Inputs) -> tuple[Tokens, Places]:
    """The prompt, then query k at the position of x_k."""
    places = torch.arange(tokens.shape[1], device=tokens.device)
    return torch.cat([tokens, queries], dim=1), torch.cat([places, places[X_TOKENS]])


def visible(places: Places) -> Bool[Tensor, "query key"]:
    """A token sees itself, and the prompt's tokens at earlier positions."""
    order = torch.arange(len(places), device=places.device)
    return (places < places[:, None]) & (places == order) | (order == order[:, None])


def token_names(points: int) -> list[str]:
    return [f"{kind}{index}" for index in range(points) for kind in "xy"]
