"""The explorer's redraws and a large shared page, in Chromium."""

import shutil
import threading
from collections.abc import Iterator
from pathlib import Path
from statistics import median

from playwright.sync_api import sync_playwright

import mechicl
from benchmarks.timing import Row, seconds
from mechicl.model import initialise
from mechicl.viewer.explorer import explorer, serve

# From the change until the plot, which is drawn last, has been painted.
_TIME_A_CHANGE = """(selector) => new Promise((done) => {
    const start = performance.now();
    document.querySelector(".js-plotly-plot").once("plotly_afterplot", () =>
        requestAnimationFrame(() => done((performance.now() - start) / 1000)));
    document.querySelector(selector).click();
})"""
_CHANGES = {
    "ablate a head": "input[name=L1H0]",
    "draw a new prompt": "div:has(> #seed) > button:last-of-type",
}


def pages(folder: Path) -> Iterator[Row]:
    server = serve(explorer(["lines"]))
    threading.Thread(target=server.serve_forever, daemon=True).start()
    spec = mechicl.make_spec("paper-quadratic")
    model = initialise(mechicl.Transformer(spec.model, spec.task), 0, gpt2=False)
    path = mechicl.attention_page(model).save(folder / "page.html")
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.goto(f"http://127.0.0.1:{server.port}/")
        page.wait_for_selector(".scatterlayer .trace")
        for name, selector in _CHANGES.items():
            times = []
            for _ in range(15):
                page.wait_for_timeout(300)
                times.append(page.evaluate(_TIME_A_CHANGE, selector))
            yield Row(
                f"explorer: {name}",
                median(times),
                target="0.2 s",
                note=f"slowest {max(times):.3f} s",
            )

        def open_page() -> None:
            page.goto(path.as_uri())
            page.wait_for_selector("body[data-ready]")

        size = f"{path.stat().st_size / 1e6:.1f} MB"
        yield Row(
            "open a page of 12 x 8 heads, 202 tokens",
            seconds(open_page, 3),
            None,
            "3 s, 15 MB",
            size,
        )
    server.shutdown()
