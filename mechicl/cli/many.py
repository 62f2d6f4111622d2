"""`mechicl sweep` and `mechicl reproduce`."""

import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from mechicl.cli.options import Csv, Device, Json, Plugins, Slurm, Workers

_Plan = Annotated[
    bool, typer.Option("--plan", help="List the runs and estimate the time. Run nothing.")
]


def _scheduler(
    folder: Path, workers: int | None, device: str | None, flags: list[str] | None, base: Any = None
) -> Any:
    from mechicl import scheduling
    from mechicl.values import parse_settings

    slurm = (base or scheduling.Slurm()).replace(**parse_settings(flags)) if flags else base
    return scheduling.Scheduler(folder, workers, device, slurm)


def _show_plan(scheduler: Any, specs: list[Any], as_json: bool, as_csv: bool) -> None:
    from mechicl.cli.output import note, show

    table, minutes = scheduler.plan(specs)
    show(table, as_json, as_csv)
    left = (~table["trained"]).sum()
    note(
        f"{len(table)} distinct runs, {left} still to train: roughly "
        f"{minutes:,.0f} minutes, by a count of operations."
    )


def _finish(failures: dict[str, str]) -> None:
    for name, reason in failures.items():
        print(f"Failed: {name}: {reason}", file=sys.stderr)
    raise typer.Exit(1 if failures else 0)


def sweep(
    file: Annotated[Path, typer.Argument(metavar="FILE.toml")],
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="By default sweeps/NAME.")] = None,
    plan: _Plan = False,
    workers: Workers = None,
    slurm: Slurm = None,
    device: Device = None,
    plugins: Plugins = None,
    as_json: Json = False,
    as_csv: Csv = False,
) -> None:
    """Train a grid of runs, here or on Slurm, and gather one table."""
    from mechicl.cli.output import show
    from mechicl.sweep import Sweep

    grid = Sweep.read(file)
    scheduler = _scheduler(out or Path("sweeps", file.stem), workers, device, slurm, grid.slurm)
    if plan:
        _show_plan(scheduler, [spec for _, spec in grid.cells], as_json, as_csv)
        return
    table, failures = grid.run(scheduler)
    show(
        table,
        as_json,
        as_csv,
        table.filter([*grid.cells[0][0], "test", "error", "low", "high", "run"]),
    )
    _finish(failures)


def reproduce(
    names: Annotated[
        list[str] | None, typer.Argument(metavar="[ID|FILE.py]...", help="By default, all.")
    ] = None,
    scale: Annotated[str, typer.Option(help="smoke, laptop or paper.")] = "laptop",
    recipe: Annotated[str, typer.Option(help="fast, adam or paper.")] = "fast",
    language_model: Annotated[
        str | None, typer.Option(metavar="hf:NAME", help="In place of the scale's.")
    ] = None,
    out: Annotated[Path, typer.Option(metavar="DIR")] = Path("reproduction"),
    list_only: Annotated[
        bool, typer.Option("--list", help="List the experiments. Run nothing.")
    ] = False,
    plan: _Plan = False,
    workers: Workers = None,
    slurm: Slurm = None,
    device: Device = None,
    plugins: Plugins = None,
    as_json: Json = False,
    as_csv: Csv = False,
) -> None:
    """Rebuild the papers' figures and tables, and judge their claims."""
    from mechicl.cli.output import note, show
    from mechicl.experiments import Reproduction, scale_named

    work = Reproduction(
        names or (),
        scale_named(scale, recipe, language_model),
        _scheduler(out, workers, device, slurm),
    )
    if list_only:
        show(work.listing(), as_json, as_csv)
    elif plan:
        _show_plan(work.scheduler, work.specs(), as_json, as_csv)
    else:
        verdicts, failures = work.run()
        show(verdicts, as_json, as_csv)
        note(f"Report: {work.folder / 'index.html'}")
        _finish(failures)
