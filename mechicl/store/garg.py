"""Importing a checkpoint written by Garg et al.'s code, or by Wang et al.'s fork of it."""

import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import yaml
from torch import Tensor

from mechicl.errors import UserError
from mechicl.files import read_text, user_path
from mechicl.model import Architecture, Transformer
from mechicl.store.run import MANIFEST, Run
from mechicl.store.specs import make_spec
from mechicl.store.writer import Writer, new_record, sole_writer
from mechicl.training import Curriculum, RunSpec
from mechicl.values import flatten

# Their task names and arguments, and ours.
_TASKS = {
    "linear_regression": "linear",
    "sparse_linear_regression": "sparse",
    "noisy_linear_regression": "noisy",
    "quadratic_regression": "quadratic",
    "relu_2nn_regression": "relu-net",
    "decision_tree": "tree",
}
_TASK_KEYS = {
    "sparsity": "task.function.active",
    "hidden_layer_size": "task.function.hidden",
    "depth": "task.function.depth",
    "noise_std": "task.labels.std",
    "renormalize_ys": "task.labels.rescale",
}
_BLOCK_WEIGHTS = {
    "ln1.w": "ln_1.weight",
    "ln1.b": "ln_1.bias",
    "ln2.w": "ln_2.weight",
    "ln2.b": "ln_2.bias",
    "attn.b_O": "attn.c_proj.bias",
    "mlp.W_in": "mlp.c_fc.weight",
    "mlp.b_in": "mlp.c_fc.bias",
    "mlp.W_out": "mlp.c_proj.weight",
    "mlp.b_out": "mlp.c_proj.bias",
}


def import_checkpoint(
    source: str | Path,
    out: str | Path,
    step: int | None = None,
    settings: Mapping[str, Any] | None = None,
) -> Run:
    """Convert `state.pt`, or `model_<step>.pt`. `settings` can say what the task was."""
    source, out = user_path(source), user_path(out)
    for key in flatten(dict(settings or {})):
        if key.partition(".")[0] != "task" or key == "task.dim":
            raise UserError(f"The checkpoint settles {key}. Only its task can be set.")
    try:
        config = yaml.safe_load(read_text(source / "config.yaml"))
        if not isinstance(config, dict):
            raise TypeError("config.yaml holds no keys")
        tensors, step = _read_weights(source, step)
        spec = _spec(config, max(1, step), dict(settings or {}))
        model = Transformer(spec.model, spec.task)
        model.load_state_dict(convert_weights(tensors, spec.model, spec.task.has_word_labels))
    except (yaml.YAMLError, LookupError, TypeError, AttributeError, RuntimeError) as error:
        problem = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
        raise UserError(
            f"{source} is not a whole checkpoint in Garg et al.'s format: {problem}"
        ) from None
    if not all(weight.isfinite().all() for weight in model.parameters()):
        raise UserError(f"{source} has weights that are not finite.")
    with sole_writer(out):
        if (out / MANIFEST).exists() and Run(out).record["files"]:
            raise UserError(f"{out} already holds a run. Choose a new folder with --out.")
        points = spec.curriculum.stage(spec.task, spec.steps - 1, spec.steps, 0).points
        writer = Writer(out, new_record(spec, imported=True))
        writer.save(
            spec.steps, [], checkpoint=None, snapshot=model.state_dict(), trained_points=points
        )
    return Run(out)


def _read_weights(source: Path, step: int | None) -> tuple[dict[str, Tensor], int]:
    path = source / ("state.pt" if step is None else f"model_{step}.pt")
    if not path.is_file():
        others = ", ".join(sorted(other.name for other in source.glob("model_*.pt")))
        raise UserError(f"There is no file {path}. Choose another with --step: {others or 'none'}.")
    try:
        content = torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, EOFError, OSError, RuntimeError, IndexError):
        raise UserError(f"{path} is damaged, or holds objects other than tensors.") from None
    return (content["model_state_dict"], content["train_step"]) if step is None else (content, step)


def _spec(config: dict[str, Any], step: int, settings: dict[str, Any]) -> RunSpec:
    model, training = config["model"], config["training"]
    if model.get("family", "gpt2") != "gpt2":
        raise UserError(f"Only the gpt2 family can be imported, and this is {model['family']!r}.")
    if "task" not in settings:
        arguments = training.get("task_kwargs") or {}
        if training["task"] not in _TASKS or not arguments.keys() <= _TASK_KEYS.keys():
            raise UserError(
                f"mechicl does not know the task {training['task']!r} with arguments {arguments}. "
                "Say which of its tasks that is, as in --set task=retrieval. The task also "
                "decides between the scalar and the vector read-out."
            )
        name = _TASKS[training["task"]]
        if name == "noisy":
            arguments = {"renormalize_ys": False} | arguments
        settings = {"task": name} | {_TASK_KEYS[k]: v for k, v in arguments.items()} | settings
    schedule = training.get("curriculum") or {}
    dims, points = schedule.get("dims", {}), schedule.get("points", {})
    curriculum = Curriculum(
        dim=dims.get("start"),
        points=points.get("start"),
        points_step=points.get("inc") or 1,
        every=points.get("interval"),
    )
    shape = {"layers": model["n_layer"], "heads": model["n_head"], "width": model["n_embd"]}
    found = {
        "recipe": "paper",
        "steps": step,
        "model": shape | {"max_points": model["n_positions"]},
        "task.dim": model["n_dims"],
        "task.points": points.get("end", model["n_positions"]),
        "curriculum": curriculum,
    }
    found |= {key: training[key] for key in ("batch_size", "learning_rate") if key in training}
    return make_spec("lines", found | settings)


def convert_weights(
    theirs: Mapping[str, Tensor], architecture: Architecture, vector_labels: bool = False
) -> dict[str, Tensor]:
    """A Hugging Face GPT2Model between two linear maps, in HookedTransformer's layout."""
    if f"_backbone.h.{architecture.layers}.ln_1.weight" in theirs:
        raise UserError(f"The weights have more than the {architecture.layers} layers configured.")
    read_out = "_read_out_keep_dim" if vector_labels else "_read_out"
    ours = {
        "embed.W_E": theirs["_read_in.weight"].T,
        "embed.b_E": theirs["_read_in.bias"],
        "pos_embed.W_pos": theirs["_backbone.wpe.weight"],
        "ln_final.w": theirs["_backbone.ln_f.weight"],
        "ln_final.b": theirs["_backbone.ln_f.bias"],
        "unembed.W_U": theirs[f"{read_out}.weight"].T,
        "unembed.b_U": theirs[f"{read_out}.bias"],
    }
    for layer in range(architecture.layers):
        old, heads = f"_backbone.h.{layer}.", architecture.heads
        block = {new: theirs[old + name] for new, name in _BLOCK_WEIGHTS.items()}
        block["attn.W_O"] = theirs[old + "attn.c_proj.weight"].unflatten(0, (heads, -1))
        weights = theirs[old + "attn.c_attn.weight"].unflatten(1, (3, heads, -1))
        biases = theirs[old + "attn.c_attn.bias"].unflatten(0, (3, heads, -1))
        for index, letter in enumerate("QKV"):
            block[f"attn.W_{letter}"] = weights[:, index].transpose(0, 1)
            block[f"attn.b_{letter}"] = biases[index]
        ours |= {f"blocks.{layer}.{name}": weight for name, weight in block.items()}
    return ours
