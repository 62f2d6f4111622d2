"""How a prompt becomes tokens, and which of those are queries and labels."""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal, TypeAlias

import torch
from einops import rearrange
from jaxtyping import Shaped
from torch import Tensor
from torch.nn.functional import pad

from mechicl.errors import UserError, look_up
from mechicl.predictor import as_prompts

# Vectors as [batch, pos, width], or symbols as [batch, pos].
Tokens: TypeAlias = Shaped[Tensor, "batch pos ..."]
TokenKind: TypeAlias = Literal["all", "x", "y"]
ALL_TOKENS = slice(None)


class Layout:
    """Prediction i is read at the i-th of the tokens `queries`. The i-th of `labels` answers it."""

    queries: ClassVar[slice]
    labels: ClassVar[slice]
    tokens_per_point: ClassVar[int]

    def checked(self, xs: Any, ys: Any) -> tuple[Tensor, Tensor]:
        """A caller's tensors, arrays or lists as tensors, if they are prompts of this layout."""
        raise NotImplementedError

    def to_tokens(self, xs: Tensor, ys: Tensor) -> Tensor:
        """Unchecked, so that it never waits for the device. It takes extra leading axes."""
        raise NotImplementedError

    def token_names(self, points: int) -> list[str]:
        raise NotImplementedError

    def token_count(self, points: int) -> int:
        return self.tokens_per_point * points

    def point_count(self, tokens: int) -> int:
        """The points that this many tokens begin, the last perhaps without its label."""
        return -(-tokens // self.tokens_per_point)

    def rows(self, kind: TokenKind) -> slice:
        kinds = {"all": ALL_TOKENS, "x": self.queries, "y": self.labels}
        return look_up("kind of token", kind, kinds)


@dataclass(frozen=True)
class Interleaved(Layout):
    """x_i is token 2i and y_i is token 2i + 1. The narrower of the two is padded with zeros."""

    queries: ClassVar[slice] = slice(0, None, 2)
    labels: ClassVar[slice] = slice(1, None, 2)
    tokens_per_point: ClassVar[int] = 2
    x_dim: int
    y_dim: int

    @property
    def width(self) -> int:
        return max(self.x_dim, self.y_dim)

    def checked(self, xs: Any, ys: Any) -> tuple[Tensor, Tensor]:
        xs, ys = as_prompts(xs, ys)
        if (xs.shape[-1], ys.shape[-1]) != (self.x_dim, self.y_dim):
            raise UserError(
                f"The model takes inputs of dimension {self.x_dim} and labels of dimension "
                f"{self.y_dim}, got {xs.shape[-1]} and {ys.shape[-1]}."
            )
        return xs, ys

    def to_tokens(self, xs: Tensor, ys: Tensor) -> Tensor:
        pair = [pad(part, (0, self.width - part.shape[-1])) for part in (xs, ys)]
        return rearrange(torch.stack(pair, -2), "... point pair width -> ... (point pair) width")

    def token_names(self, points: int) -> list[str]:
        return [f"{kind}{index}" for index in range(points) for kind in "xy"]


@dataclass(frozen=True)
class Symbols(Layout):
    """Each token is one of `count` symbols. It is a query, and the label of the token before."""

    queries: ClassVar[slice] = ALL_TOKENS
    labels: ClassVar[slice] = slice(1, None)
    tokens_per_point: ClassVar[int] = 1
    count: int

    def checked(self, xs: Any, ys: Any) -> tuple[Tensor, Tensor]:
        xs, ys = torch.as_tensor(xs), torch.as_tensor(ys)
        is_whole = not (xs.is_floating_point() or ys.is_floating_point())
        if not is_whole or xs.ndim != 2 or xs.shape != ys.shape or 0 in xs.shape:
            raise UserError(
                "Expected xs and ys as integers of shape [batch, point], with no empty axis; got "
                f"{xs.dtype} of {list(xs.shape)} and {ys.dtype} of {list(ys.shape)}."
            )
        for name, values in (("xs", xs), ("ys", ys)):
            for place in ((values < 0) | (values >= self.count)).nonzero()[:1].tolist():
                raise UserError(
                    f"{name}{place} is {int(values[tuple(place)])}, and the symbols run from 0 "
                    f"to {self.count - 1}."
                )
        return xs.long(), ys.long()

    def to_tokens(self, xs: Tensor, ys: Tensor) -> Tensor:
        return xs

    def token_names(self, points: int) -> list[str]:
        return [f"x{index}" for index in range(points)]
