"""Clocks, and the row that every benchmark reports."""

import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from statistics import median
from typing import Any

import psutil
import torch


@dataclass
class Row:
    """`ours` and `peer` are seconds, from the same run."""

    work: str
    ours: float
    peer: float | None = None
    target: str = ""
    note: str = ""


def seconds(work: Callable[[], Any], repeats: int = 1, warm_up: int = 0) -> float:
    times = []
    for _ in range(warm_up + repeats):
        start = time.perf_counter()
        work()
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return median(times[warm_up:])


def command(*arguments: object) -> tuple[float, float]:
    """Seconds and peak MiB of one `mechicl` command, start-up included."""
    start, peak = time.perf_counter(), 0
    line = [sys.executable, "-m", "mechicl", *map(str, arguments)]
    process = psutil.Popen(line, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    while process.poll() is None:
        peak = max(peak, process.memory_info().rss)
        time.sleep(0.02)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, line)
    return time.perf_counter() - start, peak / 2**20


def memory_row(work: str, prompts: int, *arguments: object) -> Row:
    _, small = command(*arguments, "--prompts", prompts)
    elapsed, large = command(*arguments, "--prompts", 10 * prompts)
    note = f"{small:.0f} MiB at {prompts:,} prompts, {large:.0f} MiB at ten times that"
    return Row(work, elapsed, target="flat memory", note=note)
