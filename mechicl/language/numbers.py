"""Prompts of numbers as text, in Vacareanu et al.'s format, and a model's greedy answers.

Feature 0: 0.53
Feature 1: -1.20
Output: 2.07

Feature 0: 1.10
Feature 1: 0.34
Output:
"""

import re
import warnings
from collections.abc import Sequence
from math import nan
from typing import TYPE_CHECKING, Any

import torch
from jaxtyping import Float
from torch import Tensor

from mechicl.errors import NotApplicable, UserError
from mechicl.language.decoding import Branch, Tree, grow
from mechicl.predictor import Inputs, Labels, as_prompts
from mechicl.tasks import SquaredError, Task

if TYPE_CHECKING:
    from mechicl.language.model import LanguageModel

DECIMALS = 2
# An answer that runs on past this many tokens for each coordinate is not a number.
ANSWER_TOKENS = 24
_NUMBER = re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?")
# Any other character shows at once that an answer is not a number.
_UNFINISHED = re.compile(r"[-+0-9.,eE \t]*")
_LARGEST = torch.finfo(torch.float32).max
# Rounding spoils values whose typical size is under this many units of the last decimal.
_FEWEST_STEPS = 5


def format_of(model: "LanguageModel") -> str:
    """A sentence for whoever reads its results."""
    return (
        f"{model.name} reads each pair as the lines “Feature 0: x” and “Output: y”, with "
        f"{model.decimals} decimals, and answers greedily."
    )


def require_numbers(model: "LanguageModel", task: Task) -> None:
    if not isinstance(task.objective, SquaredError):
        raise NotApplicable(
            f"{model.name} answers with numbers, and {task.name} is scored by "
            f"{task.objective.name}."
        )


def _text(value: float, decimals: int) -> str:
    return f"{value:z.{decimals}f}"


def _query_tokens(model: "LanguageModel", x: Sequence[float], is_first: bool) -> list[int]:
    lines = [f"Feature {index}: {_text(value, model.decimals)}" for index, value in enumerate(x)]
    text = "\n".join([*lines, "Output:"])
    return model.encode(text) if is_first else model.encode(f"\n\n{text}", after="0")


def _label_tokens(model: "LanguageModel", y: Sequence[float]) -> list[int]:
    text = ", ".join(_text(value, model.decimals) for value in y)
    return model.encode(f" {text}", after="Output:")


def as_tree(
    model: "LanguageModel",
    xs: Float[Tensor, "point x_dim"],
    ys: Float[Tensor, "point y_dim"],
    queries: Float[Tensor, "point x_dim"] | None = None,
) -> Tree:
    """One prompt, with a branch for the answer at each point. Its last label is never written."""
    trunk, branches = list(model.start), []
    for k, (x, y) in enumerate(zip(xs.tolist(), ys.tolist(), strict=True)):
        if queries is not None:
            branches.append(Branch(len(trunk), _query_tokens(model, queries[k].tolist(), k == 0)))
        trunk += _query_tokens(model, x, k == 0)
        if queries is None:
            branches.append(Branch(len(trunk)))
        trunk += _label_tokens(model, y)
    return Tree(trunk[: branches[-1].prefix], branches)


def _points_in_window(model: "LanguageModel", trees: Sequence[Tree], y_dim: int) -> int:
    assert model.window
    longest = max(tree.branches[-1].length / len(tree.branches) for tree in trees)
    # The last point has no label yet, and other prompts may be a little longer than these.
    return int(0.95 * (model.window - y_dim * ANSWER_TOKENS) / longest)


def most_points(model: "LanguageModel", xs: Inputs, ys: Labels) -> int | None:
    """How many points like these fit in the model's window, if it has one."""
    if not model.window:
        return None
    return _points_in_window(model, _trees(model, xs, ys), ys.shape[-1])


def _trees(
    model: "LanguageModel", xs: Inputs, ys: Labels, queries: Inputs | None = None
) -> list[Tree]:
    asked = [None] * len(xs) if queries is None else queries
    return [as_tree(model, *prompt) for prompt in zip(xs, ys, asked, strict=True)]


def fitting_trees(
    model: "LanguageModel", xs: Inputs, ys: Labels, queries: Inputs | None = None
) -> list[Tree]:
    """A prompt that leaves no room for its answer is refused, and never cut."""
    trees = _trees(model, xs, ys, queries)
    length = max(tree.branches[-1].length for tree in trees) + ys.shape[-1] * ANSWER_TOKENS
    if model.window and length > model.window:
        fitting = _points_in_window(model, trees, ys.shape[-1])
        advice = f"about {fitting} would fit" if fitting > 0 else "not even one would fit"
        raise UserError(
            f"As text, a prompt of {xs.shape[1]} points and its answer take {length:,} tokens, and "
            f"{model.name} takes at most {model.window:,}. Use fewer points: {advice}."
        )
    return trees


def read_numbers(text: str, count: int) -> list[float]:
    """The numbers of an answer's first line, or NaN unless that line ends and holds just these."""
    line, end, _ = text.partition("\n")
    parts = [part.strip() for part in line.split(",")]
    if not (end and len(parts) == count and all(map(_NUMBER.fullmatch, parts))):
        return [nan] * count
    numbers = list(map(float, parts))
    return numbers if max(map(abs, numbers)) <= _LARGEST else [nan] * count


def answers(
    model: "LanguageModel", xs: Any, ys: Any, queries: Any = None, only_last: bool = False
) -> Float[Tensor, "batch answer y_dim"]:
    """The answer at each point, in float64. One that is not a number is NaN."""
    xs, ys = as_prompts(xs, ys)
    if queries is not None:
        queries, _ = as_prompts(queries, ys)
    _warn_of_rounding(model, xs, ys)
    trees, y_dim = fitting_trees(model, xs, ys, queries), ys.shape[-1]
    if only_last:
        trees = [Tree(trunk, branches[-1:]) for trunk, branches in trees]

    def text_of(written: list[int]) -> str:
        if written[-1] == model.tokenizer.eos_token_id:
            return model.tokenizer.decode(written[:-1]) + "\n"
        return model.tokenizer.decode(written)

    def has_ended(written: list[int]) -> bool:
        return not _UNFINISHED.fullmatch(text_of(written).replace("\r", " "))

    grow(model, trees, has_ended, y_dim * ANSWER_TOKENS)
    read = [[read_numbers(text_of(b.written), y_dim) for b in tree.branches] for tree in trees]
    return torch.tensor(read, dtype=torch.float64, device=ys.device)


def _warn_of_rounding(model: "LanguageModel", xs: Inputs, ys: Labels) -> None:
    for name, values in (("an input", xs), ("the label", ys)):
        sizes = values.square().mean((0, 1)).sqrt()
        if ((sizes > 0) & (sizes < _FEWEST_STEPS * 10.0**-model.decimals)).any():
            warnings.warn(
                f"With {model.decimals} decimals, most of {name} is rounded away before "
                f"{model.name} sees it. Rescale it, or name the model as hf:NAME:decimals=4.",
                stacklevel=1,
            )
