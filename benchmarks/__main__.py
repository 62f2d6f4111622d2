"""`python -m benchmarks [NAME]...` times mechicl beside its peers. Run it on an idle machine."""

import sys
import tempfile
from importlib import import_module
from pathlib import Path

from benchmarks.timing import HEADINGS
from mechicl.errors import look_up

# Each benchmark's module, which is imported only if it is chosen.
QUICK = {
    "edges": "edges",
    "lines": "training",
    **dict.fromkeys(["steps", "stack"], "steps"),
    **dict.fromkeys(["suites", "files", "sweep"], "evaluating"),
    **dict.fromkeys(["heads", "probes", "bank"], "probing"),
    **{name: name for name in ["estimators", "pages", "language", "regression", "growth"]},
    **{name: name for name in ["processors", "operations", "start_up", "algorithms", "importing"]},
    "function_vectors": "function_vectors",
}
# These take from five minutes to an hour, and run only when named.
SLOW = dict.fromkeys(["presets", "precision", "twenty", "garg", "peers"], "training")
SLOW["coverage"] = "coverage"
SLOW |= dict.fromkeys(["symbols", "symbol_peers"], "symbols")

modules = {name: look_up("benchmark", name, QUICK | SLOW) for name in sys.argv[1:] or QUICK}
chosen = [getattr(import_module(f"benchmarks.{module}"), name) for name, module in modules.items()]
print("|", " | ".join(HEADINGS), "|\n" + "|---" * len(HEADINGS) + "|")
for benchmark in chosen:
    with tempfile.TemporaryDirectory() as folder:
        for row in benchmark(Path(folder)):
            print("|", " | ".join(row.cells()), "|", flush=True)
