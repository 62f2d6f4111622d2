"""Time to a trained model."""

from collections.abc import Iterator
from pathlib import Path

import mechicl
from benchmarks.gpt2_peer import Peer
from benchmarks.timing import Row, command, seconds
from mechicl.evaluation.naim import coefficient_shift

# The peer still had error 0.019 after this many steps, so this bounds its time from below.
PEER_STEPS = 16_000


def error_at_sigma_1(predictor: object) -> float:
    return mechicl.evaluate(predictor, coefficient_shift()[:1], by_length=False)["error"].item()


def lines(folder: Path) -> Iterator[Row]:
    step = seconds(Peer(mechicl.make_spec()).step, repeats=60, warm_up=5)
    for name, flags in (("--no-report", ["--no-report"]), ("with its report", [])):
        out = folder / name
        elapsed, memory = command("train", "--device=cpu", "--out", out, *flags)
        note = f"error {error_at_sigma_1(out):.4f}, {memory:.0f} MiB; peer step {1e3 * step:.0f} ms"
        yield Row(f"mechicl train {name}", elapsed, PEER_STEPS * step, "20x" * bool(flags), note)


def equivariant(folder: Path) -> Iterator[Row]:
    elapsed, _ = command(
        "train", "lines-equivariant", "--device=cpu", "--no-report", "--out", folder
    )
    errors = mechicl.evaluate(folder, "coefficient-shift", by_length=False)["error"]
    note = f"error {errors.iloc[0]:.2g} at σ = 1 and {errors.iloc[-1]:.2g} at σ = 10"
    yield Row("mechicl train lines-equivariant", elapsed, target="300 s", note=note)


def presets(folder: Path) -> Iterator[Row]:
    for name in (
        "linear",
        "quadratic",
        "relu-net",
        "mixture",
        "retrieval",
        "linear-retrieval",
    ):
        elapsed, _ = command("train", name, "--device=cpu", "--no-report", "--out", folder / name)
        errors = mechicl.evaluate(
            folder / name, "in-distribution", by_length=False, with_baselines=True
        )
        best = errors[1:].sort_values("error").iloc[0]
        note = (
            f"error {errors['error'][0]:.2g}; best baseline "
            f"{best['error']:.2g} ({best['predictor']})"
        )
        yield Row(f"mechicl train {name}", elapsed, target="300 s", note=note)
