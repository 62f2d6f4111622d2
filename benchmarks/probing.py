"""Probes and reports against TransformerLens, and the projection's bank.

The peer is a HookedTransformer where transformer-lens 3.9 is installed, and a bridge on 4.
"""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import psutil

import mechicl
from benchmarks import lens_loops
from benchmarks.subjects import small_and_large
from benchmarks.timing import Row, command, seconds, settled
from mechicl import Run
from mechicl import probes as ours
from mechicl.evaluation.suites import key_tests

LensRow = partial(Row, peer_imports="import transformer_lens")


def _ablation_rows(folder: Path, size: str, run: Run, count: int) -> Iterator[Row]:
    model, found = run.model(), {}
    loop = partial(lens_loops.ablate_heads, model, peer := model.to_transformer_lens(), count)
    theirs = settled(lambda: found.update(peer=loop().numpy()))
    own = settled(lambda: found.update(own=ours.head_ablation(model, mode="zero", prompts=count)))
    apart = abs(found["own"]["error"] / found["peer"] - 1).max()
    line = ("probe", "head-ablation", run.name, "--set=mode=zero", "--prompts", count)
    note = f"{type(peer).__name__}; errors agree to {apart:.0e}"
    yield LensRow(
        f"head-ablation, {size}, {count} prompts", own, theirs, "3x", note, command(*line)[0]
    )

    page, plan = folder / "report.html", ours.Plan(prompts=count)
    own = settled(lambda: ours.ablation_report(model, plan).save(page))
    table = ours.ablation_report(model, ours.Plan(prompts=8)).table
    passes = (table["parts"].str.count(";") + 1).sum()
    line = ("ablate", run.name, "--prompts", count, "--out", page)
    work, note = f"ablate, {size}, {count} prompts", f"peer: {passes} passes at the rate above"
    yield LensRow(work, own, theirs / len(found["peer"]) * passes, "3x", note, command(*line)[0])


def heads(folder: Path) -> Iterator[Row]:
    for (size, run), count in zip(small_and_large(folder), (256, 32), strict=True):
        yield from _ablation_rows(folder, size, run, count)


def _probe_rows(folder: Path, size: str, run: Run) -> Iterator[Row]:
    model = run.model()
    peer = model.to_transformer_lens()
    # The peer patches about six positions, and its time is scaled up to all of them.
    every = model.task.points // 3
    sampled = 2 * model.task.points / len(range(0, 2 * model.task.points, every))
    for name, loop, count, options, factor in (
        ("previous-token", lens_loops.previous_token, 256, {}, 1),
        ("attribution", lens_loops.attribution, 256, {}, 1),
        (
            "activation-patching",
            partial(lens_loops.patch_positions, every=every),
            16,
            {"by": "position"},
            sampled,
        ),
    ):
        flags = [f"--set={key}={value}" for key, value in options.items()]
        yield LensRow(
            f"{name}, {size}, {count} prompts",
            settled(partial(ours.probe, name, model, options, prompts=count)),
            factor * settled(partial(loop, model, peer, count)),
            "2x",
            "peer sampled" * (factor > 1),
            command("probe", name, run.name, "--prompts", count, *flags)[0],
        )
    page, count = folder / "page.html", len(key_tests(model.task))
    yield LensRow(
        f"view --out, {size}, {count} prompts",
        settled(lambda: mechicl.attention_page(model).save(page)),
        settled(lambda: page.write_text(lens_loops.attention_page(model, peer, count))),
        "2x",
        "peer: circuitsvis",
        command("view", run.name, "--out", page)[0],
    )


def probes(folder: Path) -> Iterator[Row]:
    for size, run in small_and_large(folder):
        yield from _probe_rows(folder, size, run)


def bank(_: Path) -> Iterator[Row]:
    prompts, process = mechicl.load("lines").task.prompts(16), psutil.Process()
    for size in (10**5, 10**6):
        before, projection = process.memory_info().rss, ours.Projection("lines", size=size)
        elapsed = seconds(partial(projection.predict, prompts.xs, prompts.ys))
        note = f"the process grew by {(process.memory_info().rss - before) / 2**20:.0f} MiB"
        yield Row(f"projection, 16 prompts, bank of {size:,}", elapsed, note=note)
