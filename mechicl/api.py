"""Training from end to end, as `mechicl train` and `mechicl.train` do it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from mechicl.evaluation import Results
from mechicl.fitting import fit
from mechicl.progress import Progress
from mechicl.store import Run
from mechicl.training import RunSpec, Trainer, make_spec

REPORT = "report.html"


def train(
    source: str | Path | RunSpec = "lines",
    out: str | Path | None = None,
    settings: Mapping[str, Any] | None = None,
    *,
    device: str | torch.device | None = None,
    eager: bool = False,
    **keys: Any,
) -> Run:
    """Train or resume a preset, a TOML file or a RunSpec, by default in `runs/<name>`.

    Keys of the spec can be keywords, as in `steps=500, model={"layers": 2}`, or dotted `settings`.
    On CUDA, `eager` turns off compilation and graph capture.
    """
    changes = {**(settings or {}), **keys}
    spec = make_spec(source, changes)
    source = source if str(source).endswith(".toml") else changes.get("preset", source)
    name = spec.task.function.kind if isinstance(source, RunSpec) else Path(source).stem
    with Progress("Training", spec.steps) as progress:

        def show(trainer: Trainer) -> None:
            progress.update(trainer.step, f"loss {trainer.metrics[-1]['loss']:.4g}")

        return fit(spec, out or Path("runs", name), device, show, eager=eager)


def write_report(run: Run, device: str | torch.device = "cpu") -> Results:
    """Test a finished run beside its baselines, and write `report.html` in its folder."""
    # Training must work without the plotting libraries.
    from mechicl.report.training import closing_tests, training_page

    model = run.model(device=device)
    results = closing_tests(run, model)
    training_page(run, model, results).save(run.folder / REPORT)
    return results
