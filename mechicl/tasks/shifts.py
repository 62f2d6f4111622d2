"""A Test: the prompts of one condition, and how their errors are summed up."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from mechicl.tasks import Prompts, Task


@dataclass(frozen=True)
class Test:
    """`columns` name the test in result tables. Errors are divided by `label_scale` squared."""

    __test__ = False  # pytest would collect it from users' test files

    name: str
    task: Task
    columns: dict[str, Any] = field(default_factory=dict)
    label_scale: float = 1.0
    # How many prompts in a row share a function, and so are resampled together.
    group: int = 1

    @property
    def first(self) -> int:
        """The shortest context that counts in a summary: the later half of the prompt does."""
        return self.task.points // 2

    def blocks(self, count: int, seed: int) -> Iterator[Prompts]:
        return self.task.blocks(count, seed)
