"""What researchers write on TransformerLens. `peer` is a `HookedTransformer`, or a bridge."""

from functools import partial
from typing import Any

import circuitsvis
import torch
from torch import Tensor

from mechicl import Transformer


def _overwrite(activation: Tensor, hook: object, where: tuple[Any, ...], values: Any) -> None:
    activation[where] = values


def _tokens(model: Transformer, count: int, seed: int = 0) -> Tensor:
    prompts = model.task.prompts(count, seed)
    return model.to_tokens(prompts.xs, prompts.ys)


def _cached(model: Transformer, peer: Any, count: int, *points: str) -> tuple[Tensor, Any]:
    names = [f"blocks.{layer}.{point}" for layer in range(model.cfg.n_layers) for point in points]
    return peer.run_with_cache(_tokens(model, count), names_filter=names)


@torch.no_grad()
def ablate_heads(model: Transformer, peer: Any, count: int) -> Tensor:
    tokens, ys, errors = _tokens(model, count), model.task.prompts(count).ys, []
    for layer in range(model.cfg.n_layers):
        for head in range(model.cfg.n_heads):
            zero = partial(_overwrite, where=(..., head, slice(None)), values=0)
            hooks = [(f"blocks.{layer}.attn.hook_z", zero)]
            squares = (peer.run_with_hooks(tokens, fwd_hooks=hooks)[:, ::2] - ys).square()
            errors.append(squares[:, model.task.points // 2 :].mean() / model.task.error_scale)
    return torch.stack(errors)


@torch.no_grad()
def previous_token(model: Transformer, peer: Any, count: int) -> list[Tensor]:
    _, cache = _cached(model, peer, count, "attn.hook_pattern")
    patterns = (cache[f"blocks.{layer}.attn.hook_pattern"] for layer in range(model.cfg.n_layers))
    return [pattern.diagonal(-1, 2, 3)[..., ::2].mean((0, 2)) for pattern in patterns]


@torch.no_grad()
def attribution(model: Transformer, peer: Any, count: int) -> list[Tensor]:
    output, cache = _cached(model, peer, count, "attn.hook_z", "hook_mlp_out")
    parts = []
    for layer, block in enumerate(model.blocks):
        z = cache[f"blocks.{layer}.attn.hook_z"][:, ::2]
        parts += [z[:, :, head] @ weight for head, weight in enumerate(block.attn.W_O)]
        parts.append(cache[f"blocks.{layer}.hook_mlp_out"][:, ::2])
    return [(part @ model.unembed.W_U * output[:, ::2]).mean() for part in parts]


@torch.no_grad()
def patch_positions(model: Transformer, peer: Any, count: int, every: int) -> None:
    """Every layer, at one position in `every`."""
    corrupted, (_, clean) = _tokens(model, count, 1), _cached(model, peer, count, "hook_resid_pre")
    for layer in range(model.cfg.n_layers):
        name = f"blocks.{layer}.hook_resid_pre"
        for position in range(0, corrupted.shape[1], every):
            where = (slice(None), position)
            patch = partial(_overwrite, where=where, values=clean[name][where])
            peer.run_with_hooks(corrupted, fwd_hooks=[(name, patch)])


@torch.no_grad()
def attention_page(model: Transformer, peer: Any, count: int) -> str:
    _, cache = _cached(model, peer, count, "attn.hook_pattern")
    names = model.layout.token_names(model.task.points)
    return "".join(
        str(circuitsvis.attention.attention_heads(pattern, names))
        for layer in range(model.cfg.n_layers)
        for pattern in cache[f"blocks.{layer}.attn.hook_pattern"]
    )
