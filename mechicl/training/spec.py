"""Everything that decides a run's weights."""

from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    ValidationInfo,
    field_validator,
    model_validator,
)

from mechicl.errors import UserError, look_up
from mechicl.model import Architecture
from mechicl.tasks import AnyTask, Task
from mechicl.tasks.catalog import task_fields
from mechicl.training.curriculum import Curriculum
from mechicl.training.recipes import RECIPES
from mechicl.values import Value, flatten

RECIPE_KEYS = ("steps", "batch_size", "learning_rate", "curriculum")


def _from_recipe(**limits: Any) -> Any:
    return Field(default=None, validate_default=True, **limits)


class RunSpec(Value):
    """Those of `RECIPE_KEYS` that are left out take the recipe's values."""

    task: AnyTask = Task()
    model: Architecture = Architecture()
    recipe: str = "fast"
    seed: Annotated[int, Field(ge=0)] = 0
    steps: int = _from_recipe(ge=1, le=10**8)
    batch_size: PositiveInt = _from_recipe()
    learning_rate: PositiveFloat = _from_recipe(le=1e6)
    curriculum: Curriculum = _from_recipe()
    head_decay: NonNegativeFloat = 0.0
    start_from: str | None = None
    snapshots: Annotated[int, Field(ge=1, le=1000)] = 12
    checkpoint_every: PositiveInt | None = None

    @field_validator("task", mode="before")
    @classmethod
    def _task_by_name(cls, task: Any) -> Any:
        return task_fields(task, Task()) if isinstance(task, str) else task

    @field_validator("start_from", mode="before")
    @classmethod
    def _one_spelling(cls, path: Any) -> Any:
        return str(Path(path)) if isinstance(path, str | Path) else path

    @field_validator("recipe")
    @classmethod
    def _known_recipe(cls, name: str) -> str:
        look_up("recipe", name, RECIPES)
        return name

    @field_validator(*RECIPE_KEYS, mode="before")
    @classmethod
    def _recipe_default(cls, value: Any, info: ValidationInfo) -> Any:
        # An invalid recipe or task is absent here, and has its own message.
        default = getattr(RECIPES[info.data.get("recipe", "fast")], str(info.field_name))
        if info.field_name != "curriculum":
            return default if value is None else value
        if value is None or isinstance(value, dict):
            return dict(default(info.data.get("task", Task()))) | (value or {})
        return Curriculum() if value == "none" else value

    @model_validator(mode="after")
    def _check_fit(self) -> Self:
        if self.task.points > self.model.capacity(self.task):
            raise UserError(f"model.max_points must be at least task.points, {self.task.points}.")
        if self.task.has_own_queries:
            raise UserError("A task with another task.query is for tests and cannot be trained.")
        if self.head_decay and not self.model.has_attention:
            raise UserError("head_decay needs a model with attention.")
        return self

    def open_fields(self) -> dict[str, Any]:
        """The fields, with a curriculum that is only the task's default left to be chosen anew."""
        default = self.curriculum == RECIPES[self.recipe].curriculum(self.task)
        return dict(self) | ({"curriculum": None} if default else {})

    def replace(self, **changes: Any) -> Self:
        """A new recipe brings its own steps, batch size, rate and curriculum."""
        if changes.get("recipe", self.recipe) != self.recipe:
            changes = dict.fromkeys(RECIPE_KEYS) | changes
        return self.parse(self.open_fields() | changes)

    def settings(self) -> dict[str, Any]:
        """The spec as dotted keys, without the one that cannot change what a run holds."""
        return {k: v for k, v in flatten(self.dump()).items() if k != "checkpoint_every"}
