"""What differs when a language model is among the predictors."""

from collections.abc import Mapping, Sequence
from typing import Any

from mechicl.errors import UserError
from mechicl.evaluation.suites import key_tests
from mechicl.language import LanguageModel
from mechicl.language.numbers import fitting_trees, most_points, require_numbers
from mechicl.seeding import Stream
from mechicl.tasks import Task, Test
from mechicl.tasks.task import MAX_POINTS

# With a small model on a laptop, a test of this many prompts takes under a minute.
TEXT_PROMPTS = 32
# The column for the share of answers that were not numbers.
NON_NUMBERS = "not_numbers"


def language_models(predictors: Mapping[str, Any]) -> dict[str, LanguageModel]:
    return {name: each for name, each in predictors.items() if isinstance(each, LanguageModel)}


def longest_text(model: LanguageModel, task: Task) -> int:
    """The most points of this task that fit in the model's window."""
    require_numbers(model, task)
    drawn = task.prompts(4, stream=Stream.REFERENCE)
    fitting = most_points(model, drawn.xs, drawn.ys)
    return MAX_POINTS if fitting is None else fitting


def require_fit(model: LanguageModel, tests: Sequence[Test], prompts: int, seed: int) -> None:
    """Try the first prompts of each test, so that a late misfit costs no work."""
    for test in tests:
        require_numbers(model, test.task)
        first = next(test.blocks(prompts, seed))[:TEXT_PROMPTS]
        try:
            fitting_trees(model, first.xs, first.ys, first.queries)
        except UserError as error:
            raise UserError(f"“{test.name}” is too long. {error}") from None


def size_text(task: Task, suites: Sequence[str], prompts: int | None) -> str:
    """What was made smaller because the command line left it open, or what cannot be."""
    if fixed := [name for name in suites if name in task.suites and task.suites[name].protocol]:
        return (
            f"The suite {fixed[0]} has a paper's own prompts, whatever --prompts says. A language "
            "model needs a GPU for so many."
        )
    smaller = []
    if not suites:
        names = ", ".join(f"“{test.name}”" for test in key_tests(task))
        smaller.append(f"only {names} (--suite profile runs all)")
    if prompts is None:
        smaller.append(f"{TEXT_PROMPTS} prompts for each test (--prompts gives more)")
    return f"A language model is slow, so this runs {', and '.join(smaller)}." if smaller else ""


def non_number_text(share: float) -> str:
    if not share:
        return "All its answers were numbers."
    return (
        f"{100 * share:.3g}% of its answers were not numbers, and each is scored as predicting 0."
    )
