"""From the names and objects that users give, to predictors and the task to test them on."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol, TypeAlias, runtime_checkable

import torch

from mechicl.errors import UserError, look_up, unknown
from mechicl.estimators import Estimator
from mechicl.files import user_path
from mechicl.language import PREFIX, LanguageModel
from mechicl.model import Model, Origin
from mechicl.predictor import Predictor
from mechicl.store.run import MANIFEST, Run, bundled_names, known_runs, load, split_step
from mechicl.tasks import Regression, Task, Test
from mechicl.tasks.task import MAX_POINTS
from mechicl.values import assign, naming, parse_settings

PredictorLike: TypeAlias = Predictor | Run | str | Path
Predictors: TypeAlias = PredictorLike | Iterable[PredictorLike] | Mapping[str, PredictorLike]


# The optional parts of a Predictor. Python 3.11 evaluates a property to check for it, so the checks
# ask first for a Model, whose name and origin are slow.
@runtime_checkable
class Named(Protocol):
    @property
    def name(self) -> str:
        """What tables call it."""


@runtime_checkable
class MadeForTask(Protocol):
    @property
    def task(self) -> Task:
        """The task that it was trained on, which suites shift."""


@runtime_checkable
class Trained(Protocol):
    @property
    def origin(self) -> Origin | None:
        """The run that it comes from."""


@runtime_checkable
class Limited(Protocol):
    @property
    def max_points(self) -> int:
        """The longest prompt that it takes."""


@dataclass(frozen=True)
class About:
    """A Predictor's optional parts, with defaults for those that it lacks."""

    name: str
    task: Task | None
    origin: Origin | None
    max_points: int


def about(predictor: object) -> About:
    """What is known of a predictor besides its predictions."""
    origin = predictor.origin if isinstance(predictor, Model | Trained) else None
    return About(
        name_of(predictor),
        task_of(predictor),
        origin if isinstance(origin, Origin) else None,
        predictor.max_points if isinstance(predictor, Limited) else MAX_POINTS,
    )


def task_of(predictor: object) -> Task | None:
    """`about(predictor).task`, without the checksum of a model's weights that the rest needs."""
    task = predictor.task if isinstance(predictor, MadeForTask) else None
    return task if isinstance(task, Task) else None


def fair_test(test: Test, predictors: Mapping[str, object]) -> Test:
    """The test as it suits what these predictors were trained on.

    If one was trained only on the last point of such prompts, that is all that the summary counts.
    The test is refused if its examples are meant to be held out, and one was trained on them.
    """
    for name, predictor in predictors.items():
        facts = about(predictor)
        if facts.origin and facts.task:
            test.task.require_held_out_from(facts.task, name)
            if facts.origin.only_last and facts.origin.trained_points == test.task.points:
                test = replace(test, only_last=True)
    return test


def is_estimator_name(name: object) -> bool:
    if not (isinstance(name, str) and name.partition(":")[0] in Estimator.kinds):
        return False
    if Path(name, MANIFEST).exists():
        raise UserError(f"Write ./{name} for the run of that name, or {name}: for the estimator.")
    return True


def estimator(
    name: str, task: Task, *, tested: Task | None = None, trained: Task | None = None
) -> Estimator:
    """An estimator such as `ridge:penalty=0.1`, with its other settings suited to the task.

    Under a shift, it keeps what it assumes of `task` and takes the label noise of `tested`. One
    that stands for what a model learnt assumes the task `trained`, where that is given.
    """
    member = estimator_class(name)
    if trained and member.follows_training and trained.dim == task.dim:
        task = trained
    member.require_fit(task)
    if isinstance(task, Regression) and isinstance(tested, Regression):
        task = task.replace(labels=tested.labels)
    return with_options(name, member.defaults_for(task))


def estimator_class(name: str) -> type[Estimator]:
    member = look_up("estimator", name.partition(":")[0], Estimator.kinds)
    assert issubclass(member, Estimator)
    return member


def options_in(name: str) -> dict[str, Any]:
    """What follows the colon of an estimator's name."""
    return parse_settings(filter(None, name.partition(":")[2].split(",")))


def with_options(name: str, defaults: Mapping[str, Any]) -> Estimator:
    data = dict(defaults)
    for key, value in options_in(name).items():
        assign(data, key, value)
    return estimator_class(name).parse(data)


def open_predictor(item: PredictorLike, device: torch.device | str = "cpu") -> Any:
    """Load a run or a language model. An estimator's name stays a name until the task is known."""
    if isinstance(item, str | Path) and str(item).startswith(PREFIX):
        return LanguageModel(str(item), device)
    if isinstance(item, Run):
        return item.model(device=device)
    if isinstance(item, str | Path) and not is_estimator_name(item):
        run, _ = split_step(item)
        if not user_path(run).exists() and str(run) not in bundled_names():
            raise unknown("run or estimator", str(item), [*known_runs(), *Estimator.kinds])
        return load(item, device=device)
    if not isinstance(item, str | Predictor):
        raise UserError(f"{type(item).__name__} is no predictor: it has no predict(xs, ys).")
    return item


def open_all(predictors: Predictors, device: torch.device | str = "cpu") -> dict[str, Any]:
    """Open each predictor, under a name that no other has."""
    if isinstance(predictors, Mapping):
        return {name: open_predictor(item, device) for name, item in predictors.items()}
    several = isinstance(predictors, Iterable) and not isinstance(predictors, str | Predictor)
    opened: dict[str, Any] = {}
    for item in predictors if several else [predictors]:  # type: ignore[union-attr]
        predictor = open_predictor(item, device)  # type: ignore[arg-type]
        name = name_of(predictor)
        copies = sum(other == name or other.startswith(f"{name} #") for other in opened)
        opened[f"{name} #{copies + 1}" if copies else name] = predictor
    return opened


def name_of(predictor: Any) -> str:
    """What tables call a predictor."""
    if isinstance(predictor, Estimator):
        fields = type(predictor).model_fields
        changed = {k: v for k, v in predictor if k != "task" and v != fields[k].default}
        return naming(predictor.kind, **changed)
    if isinstance(predictor, str):
        return predictor
    return str(predictor.name) if isinstance(predictor, Model | Named) else type(predictor).__name__


def reference_task(opened: Mapping[str, Any]) -> Task | None:
    """The training task of the first predictor that has one."""
    return next(filter(None, map(task_of, opened.values())), None)
