"""Time and memory of commands at their usual size, and at ten times that."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.evaluating import write_prompts
from benchmarks.timing import Row, command

_PROBES = [
    ("algorithm", "lines", 128),
    ("strategy", "lines", 128),
    ("circuit", "retrieval", 64),
    ("task-vector", "lines", 128),
]


def _write_table(folder: Path, rows: int) -> Path:
    inputs = pd.DataFrame(np.random.default_rng(0).normal(size=(rows, 8))).add_prefix("x")
    inputs.assign(y=inputs.sum(axis=1)).to_csv(folder / "table.csv", index=False)
    return folder / "table.csv"


def _row(work: str, size: int, arguments: Callable[[int], Sequence[object]]) -> Row:
    (short, small), (long, large) = (command(*arguments(n)) for n in (size, 10 * size))
    note = f"{short:.1f} s and {small:.0f} MiB; at ten times, {long:.1f} s and {large:.0f} MiB"
    return Row(work.format(f"{size:,}"), note=note)


def growth(folder: Path) -> Iterator[Row]:
    def grid(runs: int) -> Path:
        (folder / "grid.toml").write_text(f"[grid]\nseed = {list(range(runs))}\n")
        return folder / "grid.toml"

    def train(key: str, value: int, *flags: str) -> list[str]:
        return [
            "train",
            "--no-report",
            f"--out={folder / key}{value}",
            f"--set={key}={value}",
            *flags,
        ]

    fit = ["least-squares", "--task=linear", "--set=task.dim=20", "--set=task.points=101"]
    ablation = ["probe", "head-ablation", "retrieval", "--prompts"]
    yield _row(
        "eval, {} prompts", 12_800, lambda n: ["eval", *fit, "--suite=sorted", "--prompts", n]
    )
    yield _row("head-ablation, {} prompts", 512, lambda n: [*ablation, n])
    yield _row(
        "predict, {} prompts", 5000, lambda n: ["predict", "lines", write_prompts(folder, n)]
    )
    for probe, run, prompts in _PROBES:
        line = ["probe", probe, run, "--prompts"]
        yield _row(f"{probe}, {{}} prompts", prompts, lambda n, line=line: [*line, n])
    table = ["eval", "least-squares", "--set=task.target=y", "--task"]
    yield _row("eval, a table of {} rows", 10_000, lambda n: [*table, _write_table(folder, n)])
    yield _row("sweep --plan, {} runs", 1000, lambda n: ["sweep", grid(n), "--plan"])
    yield _row("train, {} steps", 200, lambda n: train("steps", n))
    yield _row("train, {} layers", 3, lambda n: train("model.layers", n, "--set=steps=100"))
