"""`python -m benchmarks [NAME]...` times mechicl beside its peers. Run it on an idle machine."""

import sys
import tempfile
from importlib import import_module
from pathlib import Path

from mechicl.errors import look_up

# Each benchmark's module, which is imported only if it is chosen.
BENCHMARKS = {
    **dict.fromkeys(["lines", "equivariant", "presets"], "training"),
    **dict.fromkeys(["steps", "stack"], "steps"),
    **dict.fromkeys(["heads", "bank"], "probing"),
    **{name: name for name in ["estimators", "pages", "language"]},
}

modules = {name: look_up("benchmark", name, BENCHMARKS) for name in sys.argv[1:] or BENCHMARKS}
chosen = [getattr(import_module(f"benchmarks.{module}"), name) for name, module in modules.items()]
print("| Work | mechicl (s) | Peer (s) | Ratio | Target | Note |\n|---|--:|--:|--:|---|---|")
for benchmark in chosen:
    with tempfile.TemporaryDirectory() as folder:
        for row in benchmark(Path(folder)):
            peer = f"{row.peer:.4g} | {row.peer / row.ours:.1f}x" if row.peer else " | "
            print(
                f"| {row.work} | {row.ours:.3g} | {peer} | {row.target} | {row.note} |", flush=True
            )
