"""A user's torch.optim.Optimizer as an update, with its state saved as tensors and JSON."""

import inspect
import json
from typing import Any

import torch
from torch import Tensor

from mechicl.errors import UserError
from mechicl.training.updates import Update

# The tensor that holds, as JSON, all of the state that is not a tensor.
_OUTLINE = "outline"


class TorchUpdate(Update):
    """`peak_rate` is the learning rate that the optimiser was built with."""

    def __init__(self, optimizer: torch.optim.Optimizer, rate: Tensor, peak_rate: float) -> None:
        if not isinstance(optimizer, torch.optim.Optimizer):
            raise UserError(f"build must return a torch.optim.Optimizer, got {optimizer!r}.")
        name = type(optimizer).__name__
        closure = inspect.signature(optimizer.step).parameters.get("closure")
        if closure and closure.default is closure.empty:
            raise UserError(f"{name} needs a closure, and a step computes the loss only once.")
        if not all("lr" in group for group in optimizer.param_groups):
            raise UserError(f"Each parameter group of {name} needs an `lr` for the schedule.")
        self.optimizer, self.rate = optimizer, rate
        self.shares = [float(group["lr"]) / peak_rate for group in optimizer.param_groups]

    def step(self) -> None:
        rate = float(self.rate)
        for group, share in zip(self.optimizer.param_groups, self.shares, strict=True):
            group["lr"] = share * rate
        self.optimizer.step()

    def state(self) -> dict[str, Tensor]:
        tensors: dict[str, Tensor] = {}
        outline = json.dumps(_outline(self.optimizer.state_dict(), tensors)).encode()
        return tensors | {_OUTLINE: torch.frombuffer(bytearray(outline), dtype=torch.uint8)}

    def restore(self, saved: dict[str, Tensor]) -> None:
        whole = _filled(json.loads(saved[_OUTLINE].numpy().tobytes()), saved)
        self.optimizer.load_state_dict(whole)
        # PyTorch has put each tensor on its device. It has also cast it to its weight's type, and
        # garbled any string, and this undoes both.
        weights = [weight for group in self.optimizer.param_groups for weight in group["params"]]
        for index, weight in enumerate(weights):
            live = self.optimizer.state[weight]
            for key, value in whole["state"].get(index, {}).items():
                if isinstance(value, Tensor):
                    live[key] = value.to(live[key].device)
                elif isinstance(value, str):
                    live[key] = value


def _outline(value: Any, tensors: dict[str, Tensor]) -> list[Any]:
    """The value as JSON's [type, content]. Its tensors are put into `tensors`."""
    if isinstance(value, Tensor):
        name = str(len(tensors))
        tensors[name] = value.detach()
        return ["tensor", name]
    if isinstance(value, dict):
        return ["dict", [_outline(item, tensors) for item in value.items()]]
    if isinstance(value, list | tuple):
        kind = "list" if isinstance(value, list) else "tuple"
        return [kind, [_outline(item, tensors) for item in value]]
    if isinstance(value, int | float | str | None):
        return ["plain", value]
    raise UserError(
        f"The optimiser's state holds a {type(value).__name__}. A checkpoint takes only tensors, "
        "numbers and strings, in lists, tuples and dicts."
    )


def _filled(outline: list[Any], tensors: dict[str, Tensor]) -> Any:
    kind, content = outline
    if kind == "tensor":
        return tensors[content].clone()
    if kind == "plain":
        return content
    container = {"dict": dict, "list": list, "tuple": tuple}[kind]
    return container(_filled(item, tensors) for item in content)
