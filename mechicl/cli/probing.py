"""`mechicl probe` and `mechicl ablate`."""

from pathlib import Path
from typing import Annotated

import typer

from mechicl.cli.options import RUN_HELP, Csv, Device, Json, PageOut, Plugins, Seed, Settings, given

_Prompts = Annotated[int | None, typer.Option("--prompts", min=1, help="How many prompts to use.")]


def probe(
    name: Annotated[str, typer.Argument(metavar="NAME", help="See `mechicl list probes`.")],
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A run, an estimator or hf:NAME.")],
    settings: Settings = None,
    snapshots: Annotated[bool, typer.Option("--snapshots", help="Probe every snapshot.")] = False,
    prompts: _Prompts = None,
    seed: Seed = 0,
    out: PageOut = None,
    device: Device = None,
    plugins: Plugins = None,
    as_json: Json = False,
    as_csv: Csv = False,
) -> None:
    """Run one probe. --set gives the probe's own options."""
    from mechicl import probes
    from mechicl.cli.output import note, show
    from mechicl.hardware import pick_device

    options = given(settings, prompts=prompts, seed=seed)
    result = probes.probe(
        name,
        model,
        options,
        device=pick_device(device),
        snapshots=snapshots,
        companions=bool(out) or not (as_json or as_csv),
    )
    show(result.table, as_json, as_csv)
    note("\n".join(result.findings))
    if out:
        note(f"Report: {result.save(out)}")


def ablate(
    run: Annotated[str | None, typer.Argument(metavar="RUN", help=RUN_HELP)] = None,
    plan: Annotated[
        Path | None, typer.Option(metavar="FILE.toml", help="What to ablate, and how.")
    ] = None,
    settings: Settings = None,
    prompts: _Prompts = None,
    seed: Annotated[int | None, typer.Option(min=0, help="Which test prompts to draw.")] = None,
    out: PageOut = None,
    device: Device = None,
    plugins: Plugins = None,
    as_json: Json = False,
    as_csv: Csv = False,
) -> None:
    """Ablate attention, MLPs and heads, and write a report. --set changes keys of the plan."""
    from mechicl.cli.output import note, show
    from mechicl.hardware import pick_device
    from mechicl.probes import Plan, ablation_report

    changes = given(settings, prompts=prompts, seed=seed)
    report = ablation_report(
        run, (Plan.read(plan) if plan else Plan()).replace(**changes), pick_device(device)
    )
    wide = report.table.pivot_table("error", ["run", "test", "site"], "replacement", sort=False)
    show(report.table, as_json, as_csv, wide.reset_index())
    note("\n".join(report.page.findings))
    if out:
        note(f"Report: {report.save(out)}")
