"""How large the experiments' models and tests are."""

from dataclasses import dataclass, replace
from typing import Any, TypeVar

from mechicl.errors import look_up
from mechicl.store import PRESETS, make_spec
from mechicl.store.presets import PAPER_SIZE
from mechicl.training import RECIPES, RunSpec

T = TypeVar("T")


@dataclass(frozen=True)
class Scale:
    """`sequences` is how many of Naim et al.'s 64 input sequences each of their lines gets."""

    name: str
    summary: str
    prompts: int
    sequences: int
    language_prompts: int
    language_models: tuple[str, str]
    recipe: str = "fast"

    def pick(self, smoke: T, laptop: T, paper: T) -> T:
        return {"smoke": smoke, "laptop": laptop, "paper": paper}[self.name]

    def runs(
        self, preset: str, settings: dict[str, Any] | None = None, seeds: int = 1
    ) -> list[RunSpec]:
        """A preset under this scale's recipe. A laptop trains `seeds` seeds, and paper scale 3."""
        settings = {"recipe": self.recipe, "snapshots": 1} | (settings or {})
        if self.name == "smoke":
            settings |= {"steps": 2, "batch_size": 4, "task.points": 11}
            settings |= {
                "model.layers": 2,
                "model.heads": 2,
                "model.width": 8,
                "model.head_width": 4,
            }
        return [
            make_spec(preset, settings | {"seed": seed}) for seed in range(self.pick(1, seeds, 3))
        ]

    def lines(
        self,
        layers: int = 3,
        heads: int = 4,
        width: int = 64,
        settings: dict[str, Any] | None = None,
        seeds: int = 1,
    ) -> list[RunSpec]:
        """One of Naim et al.'s models. A laptop's has at most 8 layers, at width 64."""
        if self.name != "paper":
            layers, heads, width = min(layers, 8), min(heads, 8 if layers > 2 else 16), 64
        shape = {"model": {"layers": layers, "heads": heads, "width": width}}
        return self.runs(
            self.pick("lines", "lines", "paper-lines"), shape | (settings or {}), seeds
        )

    def wang(
        self, preset: str, settings: dict[str, Any] | None = None, seeds: int = 1
    ) -> list[RunSpec]:
        """One of Wang et al.'s models. Those with scalar labels share one prompt length."""
        task = PRESETS[preset].task
        if self.name == "paper":
            size: dict[str, Any] = {"model": PAPER_SIZE, "task.points": 101}
            return self.runs(f"paper-{preset}", size | (settings or {}))
        size = {"head_decay": 0} if task.has_word_labels else {"task.points": 31}
        return self.runs(preset, size | (settings or {}), seeds)


SCALES = {
    "smoke": Scale(
        "smoke",
        "untrained toy models, to check that everything runs",
        8,
        1,
        2,
        ("hf:EleutherAI/pythia-70m",) * 2,
    ),
    "laptop": Scale(
        "laptop",
        "models of width 64, in 5 dimensions where the papers have 20",
        1280,
        64,
        16,
        ("hf:HuggingFaceTB/SmolLM2-135M", "hf:openai-community/gpt2"),
    ),
    "paper": Scale(
        "paper",
        "the papers' sizes, over three seeds",
        1280,
        64,
        128,
        ("hf:meta-llama/Meta-Llama-3-8B", "hf:meta-llama/Llama-2-7b-hf"),
    ),
}


def scale_named(name: str, recipe: str = "fast", language_model: str | None = None) -> Scale:
    scale = look_up("scale", name, SCALES)
    look_up("recipe", recipe, RECIPES)
    models = (language_model, language_model) if language_model else scale.language_models
    return replace(scale, recipe=recipe, language_models=models)
