"""Clocks, and the row that every benchmark reports."""

import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from statistics import median
from typing import Any

import psutil
import torch


@dataclass
class Row:
    """Seconds, all from one run: through Python, the peer's, and through the command line."""

    work: str
    python: float | None = None
    peer: float | None = None
    target: str = ""
    note: str = ""
    command: float | None = None
    peer_imports: str = "from transformers import GPT2Model"

    def cells(self) -> list[str]:
        """Against a command, the peer pays for its imports too."""
        ratios = ["", ""]
        if self.peer and self.python:
            ratios[0] = f"{self.peer / self.python:.1f}x"
        if self.peer and self.command:
            ratios[1] = f"{(self.peer + start_up(self.peer_imports)) / self.command:.1f}x"
        times = [f"{time:.4g}" if time else "" for time in (self.peer, self.python, self.command)]
        return [self.work, *times[:2], ratios[0], times[2], ratios[1], self.target, self.note]


HEADINGS = ["Work", "Peer (s)", "Python (s)", "Ratio", "Command (s)", "Ratio", "Target", "Note"]


@cache
def start_up(imports: str) -> float:
    return seconds(lambda: subprocess.run([sys.executable, "-c", imports], check=True), 3)


def seconds(work: Callable[[], Any], repeats: int = 1, warm_up: int = 0) -> float:
    times = []
    for _ in range(warm_up + repeats):
        start = time.perf_counter()
        work()
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return median(times[warm_up:])


def settled(work: Callable[[], Any]) -> float:
    """One timing of slow work, or the median of a few more of quick work."""
    first = seconds(work)
    return first if first > 2 else seconds(work, repeats=3)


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
