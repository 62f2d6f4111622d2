"""What earlier run formats meant, and the folder names that outlast a change of format."""

from typing import Any

from mechicl.files import checksum
from mechicl.training import RunSpec
from mechicl.values import flatten

FORMAT = 2

# Format 1 stored a recipe's name in place of these keys. The table says what trained those runs,
# so it must never change, whatever becomes of today's recipes.
_FAST_IN_FORMAT_1: dict[str, Any] = {
    "optimizer": {"kind": "muon", "momentum": 0.85, "beta1": 0.9, "beta2": 0.99},
    "weight_decay": 0.0,
    "schedule": {"kind": "linear", "warm_up": 20, "share": 0.9},
    "clip": 1.0,
    "init": "large",
    "precision": "auto",
    "loss_weights": "balanced",
    "log_every": 25,
}
FORMAT_1_RECIPES: dict[str, dict[str, Any]] = {
    "fast": _FAST_IN_FORMAT_1,
    "adam": _FAST_IN_FORMAT_1 | {"optimizer": {"kind": "adam", "beta1": 0.9, "beta2": 0.99}},
    "paper": {
        "optimizer": {"kind": "adam", "beta1": 0.9, "beta2": 0.999},
        "weight_decay": 0.0,
        "schedule": {"kind": "constant", "warm_up": 0},
        "clip": 0.0,
        "init": "gpt2",
        "precision": "float32",
        "loss_weights": "uniform",
        "log_every": 100,
    },
}


def migrated(record: dict[str, Any]) -> dict[str, Any]:
    """A manifest in today's format. Its file changes only if the run trains on."""
    if record["format"] == 1:
        spec = record["spec"] | FORMAT_1_RECIPES[record["spec"]["recipe"]]
        return record | {"format": 2, "spec": spec}
    return record


def folder_name(spec: RunSpec) -> str:
    """Equal specs get one name, and a spec that format 1 could state gets the name that it had.

    So the hash leaves out each later key that has the value which format 1 implied.
    """
    implied = flatten(FORMAT_1_RECIPES.get(spec.recipe, {}))
    hashed = {
        key: value
        for key, value in spec.settings().items()
        if key not in implied or implied[key] != value
    }
    return f"{spec.task.name}-{spec.model.name}-seed{spec.seed}-{checksum(hashed)[:10]}"
