"""`python -m benchmarks [NAME]...` times mechicl beside its peers. Run it on an idle machine."""

import sys
import tempfile
from pathlib import Path

from benchmarks import estimators, language, pages, probing, training
from mechicl.errors import look_up

BENCHMARKS = {
    "lines": training.lines,
    "presets": training.presets,
    "estimators": estimators.estimators,
    "heads": probing.heads,
    "bank": probing.bank,
    "pages": pages.pages,
    "language": language.language,
}

chosen = [look_up("benchmark", name, BENCHMARKS) for name in sys.argv[1:] or BENCHMARKS]
print("| Work | mechicl (s) | Peer (s) | Ratio | Target | Note |\n|---|--:|--:|--:|---|---|")
for benchmark in chosen:
    with tempfile.TemporaryDirectory() as folder:
        for row in benchmark(Path(folder)):
            peer = f"{row.peer:.4g} | {row.peer / row.ours:.1f}x" if row.peer else " | "
            print(
                f"| {row.work} | {row.ours:.3g} | {peer} | {row.target} | {row.note} |", flush=True
            )
