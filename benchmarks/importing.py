"""Importing a checkpoint of Garg et al.'s code, against building GPT-2 and loading it."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from tempfile import mkdtemp

import torch
import yaml

from benchmarks.gpt2_peer import Peer
from benchmarks.timing import Row, command, settled
from mechicl import RunSpec, import_checkpoint, make_spec


def _save(spec: RunSpec, folder: Path) -> None:
    shape, points = spec.model, spec.task.points
    sizes = {"n_embd": shape.width, "n_layer": shape.layers, "n_head": shape.heads}
    lengths = {"start": points, "end": points, "inc": 0, "interval": 1}
    config = {
        "model": {"family": "gpt2", "n_dims": spec.task.dim, "n_positions": 101} | sizes,
        "training": {"task": "linear_regression", "curriculum": {"points": lengths}},
    }
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    weights = {f"_{name}": weight for name, weight in Peer(spec).state_dict().items()}
    torch.save({"model_state_dict": weights, "train_step": 1}, folder / "state.pt")


def _load(spec: RunSpec, folder: Path) -> None:
    weights = torch.load(folder / "state.pt")["model_state_dict"]
    Peer(spec).load_state_dict({name[1:]: weight for name, weight in weights.items()})


def _import(folder: Path) -> None:
    import_checkpoint(folder, mkdtemp(dir=folder)).model()


def importing(folder: Path) -> Iterator[Row]:
    for spec in map(make_spec, ("linear", "paper-linear")):
        _save(spec, folder)
        yield Row(
            f"import, {spec.model.layers} x {spec.model.width}",
            settled(partial(_import, folder)),
            settled(partial(_load, spec, folder)),
            "2x",
            command=command("import", folder, "--out", mkdtemp(dir=folder))[0],
        )
