"""From a preset or a TOML file, and `--set` overrides, to a RunSpec."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mechicl.errors import UserError, look_up
from mechicl.files import read_toml
from mechicl.store.presets import PRESETS
from mechicl.tasks import Task, named_task
from mechicl.training import Curriculum, RunSpec
from mechicl.values import assign


def make_spec(
    source: str | Path | RunSpec = "lines", settings: Mapping[str, Any] | None = None
) -> RunSpec:
    """`source` is a preset or a TOML file. `settings` has dotted keys, such as `model.layers`."""
    if isinstance(source, RunSpec):
        recipe = (settings or {}).get("recipe", source.recipe)
        data, changes = dict(source.replace(recipe=recipe)), list((settings or {}).items())
    else:
        own = read_toml(source) if str(source).lower().endswith(".toml") else {"preset": source}
        preset = look_up("preset", str(own.pop("preset", "lines")), PRESETS)
        changes = [*own.items(), *(settings or {}).items()]
        tuning = preset.tuning.get(str(dict(changes).get("recipe", "fast")), {})
        data = {"task": preset.task, "model": preset.model}
        changes = [*tuning.items(), *changes]
    if "start_from" in dict(changes):
        data["curriculum"] = Curriculum()
    size = {"dim": data["task"].dim, "points": data["task"].points}
    # A whole task goes in before its parts, in whichever order the two were given.
    for key, value in sorted(changes, key=lambda pair: pair[0] != "task" or type(pair[1]) is dict):
        named = key == "task" and isinstance(value, str)
        assign(data, key, named_task(value, **size) if named else value)
    return RunSpec.parse(data)


def make_task(base: Task | None, name: str | None, settings: Mapping[str, Any]) -> Task:
    """A task to test on: `name` at the size of `base`, or `base` itself, with `task.*` changed."""
    for key in settings:
        if key.partition(".")[0] != "task":
            raise UserError(f"Only the task can be changed here, as in task.points=60; got {key}.")
    name = settings.get("task", name) if isinstance(settings.get("task", ""), str) else name
    size: dict[str, Any] = {"dim": base.dim, "points": base.points} if base else {}
    data = {"task": named_task(name, **size) if name else base or Task()}
    for key, value in settings.items():
        if key != "task" or isinstance(value, dict):
            assign(data, key, value)
    return Task.parse(data["task"])
