"""Wang et al.'s experiments on pretrained language models."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import pandas as pd

from mechicl.experiments.claims import Claim, Verdict, all_of, below, span
from mechicl.experiments.experiment import Bench, Experiment
from mechicl.language import LanguageModel
from mechicl.language.corpus import CRITERIA
from mechicl.probes import language_views
from mechicl.probes.language_tasks import ambiguous_sentences, reversed_labels, synthetic_words
from mechicl.report import curves

_DEVIATIONS = (
    "On a laptop, SmolLM2-135M stands in for Llama-3-8B and GPT-2 for Llama-2-7B, on 16 prompts."
)


def _ask(
    bench: Bench, probe: Callable[..., pd.DataFrame], examples: tuple[int, int], which: int = 0
) -> pd.DataFrame:
    model = LanguageModel(bench.scale.language_models[which], bench.device)
    table = probe(
        model, examples=bench.scale.pick(2, *examples), prompts=bench.scale.language_prompts
    )
    return table.assign(model=model.name)


def _used_criterion_leads(table: pd.DataFrame, measure: str) -> Verdict:
    accuracy = partial(span, table, "late", measure=measure)
    pairs = ((used, other) for used in CRITERIA for other in CRITERIA if other != used)
    return all_of(
        below(accuracy(used=used, scored=other), accuracy(used=used, scored=used))
        for used, other in pairs
    )


_FIG_6 = Experiment(
    "wang-fig-6",
    "Synthetic word classification, and its retrieval twin",
    partial(_ask, probe=synthetic_words, examples=(100, 200)),
    language_views.synthetic,
    claims=[
        Claim(
            "Classification stays close to chance (under twice 10%).",
            lambda t: below(span(t, "late", task="classification"), 0.2),
        ),
        Claim(
            "Retrieval does better than classification.",
            lambda t: below(
                span(t, "late", task="classification"), span(t, "late", task="retrieval")
            ),
        ),
    ],
    caption=(
        "Accuracy among ten labels. The classes are uneven, so always "
        "giving the commonest label beats 10%."
    ),
    deviations=_DEVIATIONS,
)
EXPERIMENTS = [
    Experiment(
        "wang-fig-2",
        "Labels spelt backwards",
        partial(_ask, probe=reversed_labels, examples=(20, 50)),
        partial(curves, x="k", y="accuracy", by="answer", facet="words"),
        claims=[
            Claim(
                "The model gives the reversed query more often than the reversed target.",
                lambda t: all_of(
                    below(
                        span(t, "late", words=w, answer="reversed target"),
                        span(t, "late", words=w, answer="reversed query"),
                    )
                    for w in t["words"].unique()
                ),
            )
        ],
        caption="The share of an answer's tokens that the model ranks first.",
        deviations=f"The word lists are mechicl's own, and model-written. {_DEVIATIONS}",
    ),
    _FIG_6,
    Experiment(
        "wang-fig-9",
        "Sentences that can be classified in three ways",
        partial(_ask, probe=ambiguous_sentences, examples=(30, 40)),
        language_views.ambiguous,
        claims=[
            Claim(
                "By top-5 accuracy, the criterion in use scores above the others.",
                partial(_used_criterion_leads, measure="top-5"),
            ),
            Claim(
                "It does so among the three labels too (not the paper's measure).",
                partial(_used_criterion_leads, measure="among three"),
            ),
        ],
        caption=(
            "Accuracy under each criterion. Unused criteria get their best mapping to "
            "labels, which lifts their chance level."
        ),
        deviations=f"The sentences are mechicl's own, and model-labelled. {_DEVIATIONS}",
    ),
    replace(
        _FIG_6,
        id="wang-fig-12",
        title="The synthetic tasks on a second model",
        study=partial(_ask, probe=synthetic_words, examples=(100, 200), which=1),
    ),
]
