"""The task and the training that a config of Garg et al.'s code describes, as a RunSpec."""

import warnings
from collections.abc import Iterator, Mapping
from math import sqrt
from typing import Any

from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt

from mechicl.errors import UserError
from mechicl.store.garg_config import Config
from mechicl.tasks import as_regression
from mechicl.training import Curriculum, RunSpec
from mechicl.training.settings import make_spec
from mechicl.values import Value

# For each of their tasks, our name for its function class and the arguments that it takes.
_TASKS = {
    "linear_regression": ("linear", {"scale"}),
    "sparse_linear_regression": ("sparse", {"scale", "sparsity"}),
    "noisy_linear_regression": ("linear", {"scale", "noise_std", "renormalize_ys"}),
    "quadratic_regression": ("quadratic", {"scale"}),
    "relu_2nn_regression": ("relu-net", {"scale", "hidden_layer_size"}),
    "decision_tree": ("tree", {"depth"}),
}


class _Arguments(Value):
    """Their `task_kwargs`, with their defaults."""

    scale: PositiveFloat = 1.0
    sparsity: PositiveInt = 3
    noise_std: NonNegativeFloat = 0.0
    renormalize_ys: bool = False
    hidden_layer_size: PositiveInt = 100
    depth: PositiveInt = 4


def spec_of(config: Config, steps: int, settings: Mapping[str, Any]) -> RunSpec:
    """`settings` change the task. If they name one, it replaces the config's."""
    shape, training = config.model, config.training
    if shape.family != "gpt2":
        raise UserError(f"Only the gpt2 family can be imported, and this is {shape.family!r}.")
    obstacles = " ".join(_obstacles(config))
    is_named = "task" in settings and not isinstance(settings["task"], dict)
    if obstacles and not is_named:
        raise UserError(
            f"{obstacles} To import the model even so, say which task to test it on, as in "
            "--set task=linear. Results will call that task in distribution."
        )
    found = {
        "recipe": "paper",
        "steps": steps,
        "batch_size": training.batch_size,
        "learning_rate": training.learning_rate,
        "model.layers": shape.n_layer,
        "model.heads": shape.n_head,
        "model.width": shape.n_embd,
        "model.max_points": shape.n_positions,
        "task.dim": _dim(config),
        "task.points": min(config.points.final, shape.n_positions),
        "curriculum": _curriculum(config, steps),
    }
    if is_named:
        spec = make_spec("lines", found | dict(settings))
    else:
        spec = make_spec("lines", found | _task_keys(config), settings)
    if (
        as_regression(spec.task, "An imported model").has_word_labels
        and spec.task.dim < shape.n_dims
    ):
        raise UserError(
            f"training.curriculum.dims stops at {spec.task.dim} of {shape.n_dims} dimensions, "
            "and mechicl's word labels have as many dimensions as the inputs."
        )
    if obstacles:
        warnings.warn(f"{obstacles} The run has the task that you named.", stacklevel=1)
    return spec


def _dim(config: Config) -> int:
    """The coordinates past the curriculum's end were always 0, so they are no part of the task."""
    return min(config.dims.final, config.model.n_dims)


def _obstacles(config: Config) -> Iterator[str]:
    """Why mechicl cannot draw the prompts that the model trained on."""
    training = config.training
    if training.multi_tasks:
        yield f"training.multi_tasks mixes the tasks {', '.join(training.multi_tasks)}."
    elif training.task not in _TASKS:
        yield f"mechicl does not know training.task {training.task!r}."
    elif unknown := sorted((training.task_kwargs or {}).keys() - _TASKS[training.task][1]):
        yield f"mechicl does not know the task_kwargs {', '.join(unknown)} of {training.task}."
    if training.data != "gaussian":
        yield f"mechicl does not know training.data {training.data!r}."
    if training.num_tasks:
        yield (
            f"training.num_tasks kept training to {training.num_tasks:,} functions, "
            "which the checkpoint does not hold."
        )
    if training.num_training_examples:
        yield (
            f"training.num_training_examples kept training to {training.num_training_examples:,} "
            "prompts, which the checkpoint does not hold."
        )
    if training.task == "decision_tree" and _dim(config) < config.model.n_dims:
        yield "training.curriculum.dims stops early, so the trees also split on inputs that are 0."


def _task_keys(config: Config) -> dict[str, Any]:
    name, _ = _TASKS[config.training.task]
    given = _Arguments.parse(config.training.task_kwargs or {})
    scale, noise, rescale = given.scale, given.noise_std, given.renormalize_ys
    is_plain_noise = noise > 0 and scale == 1 and _dim(config) == config.model.n_dims
    if rescale and not is_plain_noise:
        # They bring the labels' variance to n_dims, which our own `rescale` does only when plain.
        factor = sqrt(config.model.n_dims / (scale**2 * _dim(config) + noise**2))
        scale, noise, rescale = factor * scale, factor * noise, False
    own_keys = {
        "sparse": {"task.function.active": given.sparsity},
        "relu-net": {"task.function.hidden": given.hidden_layer_size},
        "tree": {"task.function.depth": given.depth},
    }
    keys: dict[str, Any] = {"task": name, **own_keys.get(name, {})}
    # A network's output is proportional to the weights of each of its two layers.
    keys["task.coefficients.std"] = sqrt(scale) if name == "relu-net" else scale
    if noise:
        keys["task.labels"] = {"kind": "noisy", "std": noise, "rescale": rescale}
    return keys


def _curriculum(config: Config, steps: int) -> Curriculum:
    """Theirs where ours can state it, and else one that stays at the stage which theirs reached."""
    dims, points = config.dims, config.points
    dims_grow, points_grow = dims.start < dims.final, points.start < points.final
    every = points.interval if points_grow else dims.interval
    if not dims_grow or (dims.inc, dims.interval) == (1, every):
        return Curriculum(
            dim=dims.at(0), points=points.at(0), points_step=points.inc or 1, every=every
        )
    return Curriculum(dim=dims.at(steps - 1), points=points.at(steps - 1), every=steps)
