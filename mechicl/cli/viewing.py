"""`mechicl view`."""

from typing import Annotated

import typer

from mechicl.cli.options import Device, PageOut, Plugins, Seed
from mechicl.errors import UserError


def view(
    runs: Annotated[
        list[str],
        typer.Argument(metavar="RUN [OTHER]", help="Runs, or hf:NAME. With --out, also RUN@STEP."),
    ],
    out: PageOut = None,
    text: Annotated[
        list[str] | None,
        typer.Option(help="A language model's prompt. With --out, it may be repeated."),
    ] = None,
    port: Annotated[int, typer.Option(min=0, max=65535, help="By default a free one.")] = 0,
    seed: Seed = 0,
    device: Device = None,
    plugins: Plugins = None,
) -> None:
    """Explore attention in the browser, or with --out write one page to share."""
    from mechicl.cli.output import note, note_bundled
    from mechicl.hardware import pick_device
    from mechicl.language import PREFIX, LanguageModel
    from mechicl.store.run import load, split_step
    from mechicl.viewer import attention_page

    is_language, where = runs[0].startswith(PREFIX), pick_device(device)
    if text and not is_language:
        raise UserError("--text is for language models, named as hf:NAME.")
    if out and port:
        raise UserError("--port is for the live explorer, and --out for a page. Choose one.")
    if out and len(runs) > 1:
        raise UserError("A page shows one run. Leave out --out to compare two.")
    if len(runs) > 1 and any(run.startswith(PREFIX) for run in runs):
        raise UserError("The explorer shows a language model by itself.")
    if not out and len(text or ()) > 1:
        raise UserError("The explorer has one text. For a page of several, add --out FILE.html.")
    note_bundled(runs)
    if out:
        model = LanguageModel(runs[0], where) if is_language else load(runs[0], device=where)
        note(f"Page: {attention_page(model, text or (), seed).save(out)}")
        return
    from mechicl.viewer.explorer import explorer, serve
    from mechicl.viewer.text_explorer import EXAMPLE, text_explorer

    if is_language:
        app = text_explorer(LanguageModel(runs[0], where), text[0] if text else EXAMPLE, seed)
    elif any(split_step(run)[1] is not None for run in runs):
        raise UserError("One snapshot needs --out FILE.html.")
    else:
        app = explorer(runs, where, seed)
    server = serve(app, port)
    print(f"http://127.0.0.1:{server.port}/", flush=True)
    note(f"From elsewhere: ssh -L {server.port}:127.0.0.1:{server.port} THIS_HOST. Ctrl-C stops.")
    server.serve_forever()
