"""The six questions of `mechicl report`, and how each is answered for one model."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from mechicl.evaluation import Results
from mechicl.model import Model
from mechicl.report import Marked, Section
from mechicl.report.figures.columns import with_interval
from mechicl.report.results import suite_section, summary_section
from mechicl.report.standing import Standing, behind_on, failures, shortfalls
from mechicl.report.summary import measures_of
from mechicl.store import open_run
from mechicl.story import mechanisms
from mechicl.story.answers import Answer, no_answer
from mechicl.story.progress import loss_curve, stages
from mechicl.table_text import cell_text, interval_text
from mechicl.tasks.shifts import IN_DISTRIBUTION
from mechicl.viewer import attention_fragment
from mechicl.viewer.maps import about_maps, has_maps

# How many of the suites in which a model falls furthest behind are drawn.
_DRAWN_SUITES = 2


@dataclass(frozen=True)
class Subject:
    """A model, with the tests of all models of its task. `key` tells its maps from theirs."""

    name: str
    model: Model
    results: Results
    standing: Standing
    seed: int
    key: str

    @property
    def has_failed(self) -> bool:
        return self.standing.verdict == "not learnt"


def _learning(subject: Subject) -> Answer:
    summary, verdict = subject.results.summary, subject.standing.verdict
    own = summary[(summary["predictor"] == subject.name) & (summary["suite"] == IN_DISTRIBUTION)]
    tones = {"learnt": "good", "at its limit": "good", "not learnt": "bad"}
    badge = Marked(verdict, tone=tones.get(verdict, "unsure"))
    if subject.standing.is_close:
        badge = Marked(f"probably {verdict}", tone="unsure")
    facts: dict[str, str | Marked] = {"its task": badge}
    for name, words in measures_of(subject.results).items():
        value, low, high = with_interval(own, name).iloc[0][[name, "low", "high"]]
        facts[words] = f"{cell_text(value)} ({interval_text(low, high)})"
    return Answer([subject.standing.finding().text], facts=facts)


def _fresh_prompts(results: Results) -> list[Section]:
    return [replace(suite_section(results, IN_DISTRIBUTION), title="On fresh prompts")]


def _failing(subject: Subject) -> Answer:
    behind = shortfalls(subject.results, subject.name)
    if behind is None:
        return no_answer("This cannot be told: it takes a task with both shifts and baselines.")
    answer = Answer(
        [behind_on(subject.results, subject.name, "It")],
        facts={"shifts on which it falls behind": len(behind)},
        details=list(failures(subject.results, subject.name, "It")),
    )
    if subject.has_failed:
        return Answer(["It fails on its own task, before any shift."]) + answer
    return answer + mechanisms.boundary(subject.model, subject.seed)


def _shifts(results: Results) -> list[Section]:
    worst = [
        suite
        for name, each in results.predictors.items()
        if isinstance(each, Model) and (behind := shortfalls(results, name)) is not None
        for suite in behind["suite"].unique()[:_DRAWN_SUITES]
    ]
    drawn = [suite_section(results, suite) for suite in dict.fromkeys(worst)]
    return [replace(summary_section(results), title="Every test"), *drawn]


def _algorithm(subject: Subject) -> Answer:
    # The references include the simple strategies at which a failed model may have stopped.
    ask = mechanisms.strategy if subject.has_failed else mechanisms.nearest_algorithm
    return ask(subject.model, subject.seed)


def _circuit(subject: Subject) -> Answer:
    # A search would describe a failed model's noise as confidently as a mechanism.
    if subject.has_failed:
        return no_answer("This cannot be told of a model that does not do its task.")
    return mechanisms.circuit(subject.model, subject.seed)


def _forming(subject: Subject) -> Answer:
    model, origin = subject.model, subject.model.origin
    if origin is None:
        return no_answer("This cannot be told: the model is from no run, so it has no snapshots.")
    if origin.edited:
        return no_answer("This cannot be told: its weights were edited, and no snapshot's were.")
    run = open_run(origin.folder)
    answer = loss_curve(run, origin.step, subject.results)
    if sum(step <= origin.step for step in run.snapshots) < 2:
        return answer + no_answer("When its parts formed cannot be told from its one snapshot.")
    if model.task.milestones():
        answer += stages(model, list(subject.results.predictors), subject.seed)
    return answer if subject.has_failed else answer + mechanisms.heads_forming(model, subject.seed)


def _attention(subject: Subject) -> Answer:
    if not has_maps(subject.model):
        return no_answer(f"This does not apply. {about_maps(subject.model)}")
    maps = attention_fragment(subject.model, subject.seed, key=subject.key)
    section = Section(f"The maps of {subject.name}", "", embedded=maps)
    return Answer(["Each head has a map below, on prompts that you can choose among."], [section])


# For each question: a model's answer, and the sections that all models of a task share.
QUESTIONS: dict[str, tuple[Callable[[Subject], Answer], Callable[[Results], list[Section]]]] = {
    "Did it learn?": (_learning, _fresh_prompts),
    "Where does it fail?": (_failing, _shifts),
    "Which algorithm is it nearest?": (_algorithm, lambda _: []),
    "Which circuit does it use?": (_circuit, lambda _: []),
    "When did that form?": (_forming, lambda _: []),
    "Where does it attend?": (_attention, lambda _: []),
}
