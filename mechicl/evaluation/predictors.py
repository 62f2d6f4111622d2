"""From the names and objects that users give, to predictors and the task to test them on."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, TypeAlias

import torch

from mechicl.errors import UserError, unknown
from mechicl.estimators import Estimator
from mechicl.files import user_path
from mechicl.predictor import Predictor
from mechicl.store.run import MANIFEST, Run, bundled_names, known_runs, load, split_step
from mechicl.tasks import Task
from mechicl.values import assign, naming, parse_settings

PredictorLike: TypeAlias = Predictor | Run | str | Path
Predictors: TypeAlias = PredictorLike | Iterable[PredictorLike] | Mapping[str, PredictorLike]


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
    kind, _, options = name.partition(":")
    member = Estimator.kinds[kind]
    assert issubclass(member, Estimator)
    if trained and member.follows_training and trained.dim == task.dim:
        task = trained
    if tested and tested.labels != task.labels:
        task = task.replace(labels=tested.labels)
    data = member.defaults_for(task)
    for key, value in parse_settings(filter(None, options.split(","))).items():
        assign(data, key, value)
    return member.parse(data)


def open_predictor(item: PredictorLike, device: torch.device | str = "cpu") -> Any:
    """Load what names a run. An estimator's name stays a name until the task is known."""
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
    if isinstance(predictor, Estimator):
        fields = type(predictor).model_fields
        changed = {k: v for k, v in predictor if k != "task" and v != fields[k].default}
        return naming(predictor.kind, **changed)
    if isinstance(predictor, str):
        return predictor
    return str(getattr(predictor, "name", type(predictor).__name__))


def reference_task(opened: Mapping[str, Any]) -> Task | None:
    """The training task of the first predictor that has one."""
    tasks = (getattr(predictor, "task", None) for predictor in opened.values())
    return next((task for task in tasks if isinstance(task, Task)), None)
