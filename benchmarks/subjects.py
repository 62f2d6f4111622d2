"""The runs that features are timed on."""

from collections.abc import Iterator
from pathlib import Path

import mechicl
from mechicl import Run

# A shape that no preset has, and that nothing was tuned on. Time does not depend on training.
_LARGE = {"task.dim": 12, "task.points": 33, "model": {"layers": 6, "heads": 6, "width": 192}}


def small_and_large(folder: Path) -> Iterator[tuple[str, Run]]:
    large = mechicl.train("linear", folder / "large", _LARGE, steps=1, device="cpu")
    for run in (Run("lines"), large):
        yield f"{run.spec.model.layers} x {run.spec.model.width}", run
