"""`mechicl check`."""

import typer

from mechicl.cli.options import Csv, Device, Json


def check(device: Device = None, as_json: Json = False, as_csv: Csv = False) -> None:
    """Check that this machine's device gives the right numbers, and time it.

    Speeds are in steps a second. The exit status is 1 if a check fails.
    """
    from mechicl.check import FAILED, check_device
    from mechicl.cli.output import show

    table = check_device(device)
    show(table, as_json, as_csv)
    if (table["result"] == FAILED).any():
        raise typer.Exit(1)
