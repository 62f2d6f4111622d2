"""The config.yaml of Garg et al.'s code, with that code's defaults."""

from pathlib import Path
from typing import Any

import yaml
from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from mechicl.errors import UserError
from mechicl.files import read_text
from mechicl.values import Value

# Keys that change neither the model nor its prompts. num_classes and the last line are Wang et
# al.'s, whose two keys about data are not read under Gaussian data.
_WITHOUT_EFFECT = {
    "": ("config", "inherit", "out_dir", "test_run", "wandb"),
    "model": ("num_classes",),
    "training": (
        *("train_steps", "save_every_steps", "keep_every_steps", "resume_id"),
        *("device", "ood_task", "multi_datas", "data_sampler_kwargs"),
    ),
}


class Shape(Value):
    family: str = "gpt2"
    n_dims: PositiveInt
    n_positions: PositiveInt
    n_embd: PositiveInt
    n_layer: PositiveInt
    n_head: PositiveInt


class Schedule(Value):
    """From `start`, `inc` is added after every `interval` steps, up to `end`."""

    start: PositiveInt
    end: PositiveInt
    inc: NonNegativeInt
    interval: PositiveInt

    @property
    def final(self) -> int:
        return self.end if self.inc else min(self.start, self.end)

    def at(self, step: int) -> int:
        return min(self.start + step // self.interval * self.inc, self.end)


class Schedules(Value):
    dims: Schedule | None = None
    points: Schedule | None = None


class Training(Value):
    task: str
    task_kwargs: dict[str, Any] | None = None
    data: str = "gaussian"
    num_tasks: PositiveInt | None = None
    num_training_examples: PositiveInt | None = None
    multi_tasks: tuple[str, ...] = ()
    batch_size: PositiveInt = 64
    learning_rate: PositiveFloat = 3e-4
    curriculum: Schedules = Schedules()


class Config(Value):
    model: Shape
    training: Training

    @property
    def dims(self) -> Schedule:
        return self.training.curriculum.dims or _constant(self.model.n_dims)

    @property
    def points(self) -> Schedule:
        return self.training.curriculum.points or _constant(self.model.n_positions)


def _constant(value: int) -> Schedule:
    return Schedule(start=value, end=value, inc=0, interval=1)


def read_config(path: Path) -> Config:
    """An unknown key is refused, since a fork of the code may have given it any meaning."""
    keys = _with_inherited(path, ())
    for section, names in _WITHOUT_EFFECT.items():
        table = keys.get(section) if section else keys
        if isinstance(table, dict):
            for name in names:
                table.pop(name, None)
    try:
        return Config.parse(keys)
    except UserError as error:
        raise UserError(
            f"{path} is not a config of Garg et al.'s code:\n{error}\n"
            "If a key of your own changes neither the model nor its prompts, delete it."
        ) from None


def _with_inherited(path: Path, heirs: tuple[Path, ...]) -> dict[str, Any]:
    """The file's keys over those of the files under `inherit`, of which later ones count more."""
    if path.resolve() in heirs:
        raise UserError(f"{path} inherits from itself.")
    try:
        own = yaml.safe_load(read_text(path))
    except yaml.YAMLError as error:
        raise UserError(f"{path} is not valid YAML: {error}") from None
    if not isinstance(own, dict):
        raise UserError(f"{path} holds no keys.")
    parents = [] if _is_merged(own) else own.get("inherit") or []
    keys: dict[str, Any] = {}
    for name in parents if isinstance(parents, list) else [parents]:
        parent = path.parent / str(name)
        if not parent.is_file():
            raise UserError(
                f"{path} has `inherit: {name}`, and there is no file {parent}. "
                "Copy it there, or use the config.yaml that training saved beside the weights."
            )
        _merge(keys, _with_inherited(parent, (*heirs, path.resolve())))
    _merge(keys, own)
    return keys


def _is_merged(keys: dict[str, Any]) -> bool:
    """Training saves a config with all that it inherited and every default, and keeps `inherit`.

    The files named there are on another machine, or may have been edited since. The sign of such a
    config is two defaults that nobody writes by hand.
    """
    training = keys.get("training")
    return "test_run" in keys and isinstance(training, dict) and "num_tasks" in training


def _merge(keys: dict[str, Any], changes: dict[str, Any]) -> None:
    for key, value in changes.items():
        if isinstance(value, dict) and isinstance(keys.get(key), dict):
            _merge(keys[key], value)
        else:
            keys[key] = value
