"""One training step, on a GPU if there is one."""

from collections.abc import Callable, Iterator
from pathlib import Path

import torch

import mechicl
from benchmarks.gpt2_peer import Peer
from benchmarks.timing import Row, seconds
from mechicl.hardware import pick_device
from mechicl.training import Trainer
from mechicl.training.stack import Stack
from mechicl.training.trainer import training_flops

DEVICE = pick_device()
ON_GPU = DEVICE.type == "cuda"
_WHOLE_TASK = {"batch_size": 64, "curriculum": "none"}


def per_call(step: Callable[[], object], calls: int) -> float:
    """Many calls to one reading of the clock, so that a GPU's queue stays full."""
    calls = 50 if ON_GPU else calls
    return seconds(lambda: [step() for _ in range(calls)], repeats=3, warm_up=1) / calls


def matmul_rate() -> float:
    size = 8192 if ON_GPU else 2048
    matrix = torch.randn(size, size, device=DEVICE).bfloat16()
    return 2 * size**3 / per_call(lambda: matrix @ matrix, 3)


def steps(_: Path) -> Iterator[Row]:
    limit = matmul_rate()
    for preset, calls in (("lines", 15), ("paper-linear", 1)):
        spec = mechicl.make_spec(preset, _WHOLE_TASK)
        work = f"{DEVICE.type} step, {spec.model.layers} x {spec.model.width}, batch 64"
        ours, peer = per_call(Trainer(spec, DEVICE).advance, calls), Peer(spec, DEVICE.type)
        share = training_flops(spec) / spec.steps / ours / limit
        note = f"float32 peer; {share:.0%} of the bf16 matmul rate, {limit / 1e12:.2f} TFLOP/s"
        yield Row(work, ours, per_call(peer.step, calls), "10x" if ON_GPU else "2.5x", note)
        if ON_GPU:
            peer.forward = torch.compile(
                torch.autocast("cuda", torch.bfloat16)(peer.forward), mode="reduce-overhead"
            )
            yield Row(work, ours, per_call(peer.step, calls), "2x", "bf16, compiled peer")


def stack(_: Path) -> Iterator[Row]:
    specs = [mechicl.make_spec("lines", {"seed": seed}) for seed in range(32 if ON_GPU else 4)]
    alone = per_call(Trainer(specs[0], DEVICE).advance, 5)
    members = Stack([Trainer(spec, DEVICE) for spec in specs])
    together = per_call(lambda: [members.update(), *map(Trainer.count_step, members.trainers)], 2)
    work = f"{DEVICE.type} step of {len(specs)} stacked models"
    yield Row(work, together, len(specs) * alone, "8x" * ON_GPU, "peer: our own, one at a time")
