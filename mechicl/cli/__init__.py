"""The command line. It parses and prints. Commands import the rest only when they run."""

import sys
import warnings
from typing import Annotated

import typer

from mechicl.cli import evaluating, listing, many, probing, training, viewing
from mechicl.errors import UserError

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command("train")(training.train)
app.command("eval")(evaluating.evaluate)
app.command("predict")(evaluating.predict)
app.command("probe")(probing.probe)
app.command("ablate")(probing.ablate)
app.command("view")(viewing.view)
app.command("reproduce")(many.reproduce)
app.command("sweep")(many.sweep)
app.command("import")(training.import_run)
app.command("list")(listing.list_names)


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(version("mechicl"))
        raise typer.Exit


@app.callback()
def root(
    _: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Print the version.")
    ] = False,
) -> None:
    """Train hooked transformers on in-context tasks, test them out of distribution, probe them."""


def main() -> None:
    warnings.formatwarning = lambda message, *_, **__: f"Warning: {message}\n"
    try:
        app(prog_name="mechicl")
    except UserError as error:
        _fail(str(error))
    except OSError as error:
        _fail(f"{error.strerror}: {error.filename}" if error.filename else str(error))


def _fail(message: str) -> None:
    print(f"Error: {message}", file=sys.stderr)
    sys.exit(2)
