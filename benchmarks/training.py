"""Time to a trained model."""

from collections.abc import Iterator
from functools import partial
from itertools import product
from pathlib import Path
from unittest import mock

import torch

import mechicl
from benchmarks.gpt2_peer import Peer
from benchmarks.timing import Row, command, seconds
from mechicl.hardware import pick_device
from mechicl.tasks.regression.naim import coefficient_shift

# After so many steps each peer's error is still over the goal of 0.005, as `peers` shows. The
# ratios are therefore lower bounds.
PAPER_STEPS = 30_000
TUNED_STEPS, TUNED_BATCH = 6000, 32
# Steps, batch size and rate.
TUNINGS = [
    (3000, 32, 1e-3),
    (3000, 32, 3e-3),
    (5000, 16, 2e-3),
    (6000, 32, 3e-3),
    (6000, 32, 5e-3),
    (10_000, 32, 3e-3),
]


def error_at_sigma_1(predictor: object) -> float:
    return mechicl.evaluate(predictor, coefficient_shift()[:1], by_length=False)["error"].item()


def errors_by_length(run: Path) -> list[float]:
    return mechicl.evaluate(run, "in-distribution", device=pick_device())["error"].tolist()


def tuned_peer(steps: int, batch_size: int, rate: float) -> Peer:
    """Adam with 100 steps of warm-up, linear decay and clipping."""
    peer = Peer(mechicl.make_spec())
    for step in range(steps):
        peer.step(batch_size, rate * min((step + 1) / 100, 1 - step / steps), clip=True)
    return peer


def peers(_: Path) -> Iterator[Row]:
    """The peers' errors along the way. It times nothing."""
    for steps, batch_size, rate in TUNINGS:
        error = error_at_sigma_1(tuned_peer(steps, batch_size, rate))
        yield Row(f"Adam at {rate}, {steps:,} steps of {batch_size}", note=f"error {error:.4f}")
    peer = Peer(mechicl.make_spec())
    for steps in range(1, PAPER_STEPS + 1):
        peer.step()
        if steps % 1000 == 0:
            note = f"error {error_at_sigma_1(peer):.4f}"
            yield Row(f"the paper recipe, {steps:,} steps", note=note)


def lines(folder: Path) -> Iterator[Row]:
    peer = Peer(mechicl.make_spec())
    paper = PAPER_STEPS * seconds(peer.step, repeats=60, warm_up=5)
    tuned = TUNED_STEPS * seconds(partial(peer.step, TUNED_BATCH, clip=True), 60, 5)
    python = seconds(lambda: mechicl.train(out=folder / "python", device="cpu"))
    bare, _ = command("train", "--device=cpu", "--no-report", "--out", folder / "bare")
    whole, memory = command("train", "--device=cpu", "--out", folder / "whole")
    note = f"error {error_at_sigma_1(folder / 'bare'):.4f}"
    yield Row("train, against the paper recipe", python, paper, "40x", note, bare)
    yield Row("train, against tuned Adam", python, tuned, "5x", note, bare)
    yield Row("train with its report", None, paper, "20x", f"{memory:.0f} MiB", whole)


def precision(folder: Path) -> Iterator[Row]:
    """Whether bf16 raises the error: the same runs with it and without."""
    for seed, bf16 in product(range(4), (True, False)):
        run = folder / f"seed {seed} in {'bf16' if bf16 else 'float32'}"
        with mock.patch("mechicl.training.step.has_bf16_units", return_value=bf16):
            mechicl.train("linear", run, seed=seed)
        note = f"error {errors_by_length(run)[-1]:.2g} at the last point; {_rounding(run)}"
        yield Row(f"train linear, {run.name}", note=note)


@torch.no_grad()
def _rounding(run: Path) -> str:
    model = mechicl.load(run, device=pick_device())
    prompts = model.task.prompts(256)
    exact, quick = (
        torch.autocast("cpu", torch.bfloat16, bf16)(model.outputs)(
            model.to_tokens(prompts.xs, prompts.ys)
        )[:, -1]
        for bf16 in (False, True)
    )
    return f"a bf16 pass adds {(quick - exact).square().mean() / model.task.error_scale:.1g}"


def _twenty_dimensions(preset: str, folder: Path, target: str) -> Iterator[Row]:
    elapsed, _ = command("train", preset, "--no-report", "--out", folder)
    errors = errors_by_length(folder)
    note = f"{errors[20]:.2g} at k = 20, {errors[40]:.2g} at k = 40; {_rounding(folder)}"
    yield Row(f"train {preset} on {pick_device()}", command=elapsed, target=target, note=note)


twenty = partial(_twenty_dimensions, "linear-20", target="0.05 at k = 40, in 1,800 s")
garg = partial(_twenty_dimensions, "paper-linear", target="0.02 and 0.0006, in 180 s on an H100")


def presets(folder: Path) -> Iterator[Row]:
    for name in ("linear", "quadratic", "relu-net", "mixture", "retrieval", "linear-retrieval"):
        elapsed, _ = command("train", name, "--device=cpu", "--no-report", "--out", folder / name)
        errors = mechicl.evaluate(
            folder / name, "in-distribution", by_length=False, with_baselines=True
        )
        best = errors[1:].sort_values("error").iloc[0]
        note = f"error {errors['error'][0]:.2g}; {best['predictor']} has {best['error']:.2g}"
        yield Row(f"train {name}", command=elapsed, target="300 s", note=note)
    run = folder / "equivariant"
    elapsed, _ = command("train", "lines-equivariant", "--device=cpu", "--no-report", "--out", run)
    errors = mechicl.evaluate(run, "coefficient-shift", by_length=False)["error"]
    note = f"error {errors.iloc[0]:.2g} at σ = 1 and {errors.iloc[-1]:.2g} at σ = 10"
    yield Row("train lines-equivariant", command=elapsed, target="300 s", note=note)
