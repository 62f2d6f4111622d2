"""Head sweeps against a real HookedTransformer, and the projection's bank."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import psutil
import torch

import mechicl
from benchmarks.timing import Row, memory_row, seconds
from mechicl import Transformer, probes
from mechicl.model import initialise


@torch.no_grad()
def hook_loop(model: Transformer, peer: torch.nn.Module, count: int) -> torch.Tensor:
    prompts, errors = model.task.prompts(count), []
    tokens = model.to_tokens(prompts.xs, prompts.ys)

    def zero(z: torch.Tensor, hook: object, head: int) -> None:
        z[:, :, head] = 0

    for layer in range(model.cfg.n_layers):
        for head in range(model.cfg.n_heads):
            hooks = [(f"blocks.{layer}.attn.hook_z", partial(zero, head=head))]
            squares = (peer.run_with_hooks(tokens, fwd_hooks=hooks)[:, ::2] - prompts.ys).square()
            errors.append(squares[:, model.task.points // 2 :].mean() / model.task.error_scale)
    return torch.stack(errors)


def compare_sweeps(model: Transformer, count: int, repeats: int) -> Row:
    peer, results = model.to_transformer_lens(), {}
    theirs = seconds(lambda: results.update(peer=hook_loop(model, peer, count)), repeats)
    ours = seconds(
        lambda: results.update(ours=probes.head_ablation(model, mode="zero", prompts=count)),
        repeats,
    )
    apart = abs(results["ours"]["error"] / results["peer"].numpy() - 1).max()
    work = f"all heads, {model.cfg.n_layers} x {model.cfg.d_model}, {count} prompts"
    return Row(work, ours, theirs, "3x", f"{type(peer).__name__}; errors agree to {apart:.0e}")


def heads(_: Path) -> Iterator[Row]:
    """The peer is a HookedTransformer only where transformer-lens 3.9 is installed."""
    yield compare_sweeps(mechicl.load("lines"), 256, 3)
    yield compare_sweeps(mechicl.load("lines"), 32, 5)
    spec = mechicl.make_spec("paper-linear")
    yield compare_sweeps(initialise(Transformer(spec.model, spec.task), 0), 32, 1)
    yield memory_row("mechicl probe head-ablation", 512, "probe", "head-ablation", "retrieval")


def bank(_: Path) -> Iterator[Row]:
    prompts = mechicl.load("lines").task.prompts(16)
    for size in (10**5, 10**6):
        elapsed = seconds(
            partial(probes.Projection("lines", size=size).predict, prompts.xs, prompts.ys)
        )
        memory = psutil.Process().memory_info().rss / 2**20
        yield Row(f"projection, 16 prompts, bank of {size:,}", elapsed, note=f"{memory:.0f} MiB")
