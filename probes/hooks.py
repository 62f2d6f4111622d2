"""Hooks that come off again whatever happens, and that leave the user's own alone."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial, wraps
from typing import Any, ParamSpec, TypeAlias, TypeVar

import torch
from torch import Tensor

from mechicl.errors import NotApplicable
from mechicl.hardware import full_precision
from mechicl.model import Transformer
from mechicl.model.tokens import Tokens
from mechicl.seeding import Stream
from mechicl.tasks import Prompts, Task

Edit: TypeAlias = Callable[[Tensor], Tensor | None]
P = ParamSpec("P")
R = TypeVar("R")
PROMPTS = 256


def measurement(function: Callable[P, R]) -> Callable[P, R]:
    """Run without gradients and in full precision."""

    @wraps(function)
    def wrapped(*args: P.args, **kwargs: P.kwargs) -> R:
        with torch.no_grad(), full_precision():
            return function(*args, **kwargs)

    return wrapped


@contextmanager
def hooked(model: Any, edits: Mapping[str, Edit]) -> Iterator[None]:
    """`model` is anything with TransformerLens's `hook_dict`."""
    with ExitStack() as stack:
        for name, edit in edits.items():
            point = model.hook_dict[name]
            point.add_hook(lambda activation, hook, edit=edit: edit(activation))
            handle = point.fwd_hooks[-1]
            stack.callback(point.fwd_hooks.remove, handle)
            stack.callback(handle.hook.remove)
        yield


def record(
    model: Transformer, tokens: Tokens, names: Iterable[str], **options: Any
) -> tuple[Tensor, dict[str, Tensor]]:
    """One pass: its output, and the activations at `names`."""
    cache: dict[str, Tensor] = {}

    def keep(name: str, activation: Tensor) -> None:
        cache[name] = activation.clone()

    with hooked(model, {name: partial(keep, name) for name in names}):
        return model(tokens, **options), cache


def at_each_layer(model: Transformer, name: str) -> list[str]:
    return [f"blocks.{layer}.{name}" for layer in range(model.cfg.n_layers)]


def batches(
    model: Transformer,
    count: int,
    seed: int,
    task: Task | None = None,
    stream: Stream = Stream.TEST,
) -> Iterator[tuple[Prompts, Tokens]]:
    """Held-out prompts and their tokens, in batches small enough to record."""
    for block in (task or model.task).blocks(count, seed, stream):
        tokens = model.to_tokens(block.xs, block.ys)
        for rows in model.batches(tokens):
            yield block[rows], tokens[rows]


def require_heads(model: Transformer) -> None:
    if not model.architecture.has_attention:
        raise NotApplicable(f"{model.name} is MLP-only: it has no attention heads.")
