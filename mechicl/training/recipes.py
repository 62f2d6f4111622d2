"""The ways to train. They share one loop and one architecture."""

from collections.abc import Callable
from dataclasses import dataclass

from mechicl.tasks import Task
from mechicl.training.curriculum import Curriculum, fast_curriculum, paper_curriculum

WARM_UP_STEPS = 20
DECAY_SHARE = 0.9


@dataclass(frozen=True)
class Recipe:
    summary: str
    steps: int
    batch_size: int
    learning_rate: float
    curriculum: Callable[[Task], Curriculum]
    muon: bool = False
    # Warm-up and decay, clipping, bf16 blocks, larger initial weights and a balanced loss.
    tuned: bool = True

    def rate_factor(self, step: int, steps: int) -> float:
        if not self.tuned:
            return 1.0
        return min(1.0, (step + 1) / WARM_UP_STEPS, (steps - step) / (DECAY_SHARE * steps))


RECIPES = {
    "fast": Recipe(
        "Muon on the blocks' matrices and Adam on the rest, with warm-up, decay and clipping",
        steps=3000,
        batch_size=32,
        learning_rate=1e-2,
        curriculum=fast_curriculum,
        muon=True,
    ),
    "adam": Recipe(
        "the fast recipe with Adam in place of Muon",
        steps=6000,
        batch_size=32,
        learning_rate=2e-3,
        curriculum=fast_curriculum,
    ),
    "paper": Recipe(
        "Adam at a constant rate in float32, as in Garg et al.",
        steps=500_000,
        batch_size=64,
        learning_rate=1e-4,
        curriculum=paper_curriculum,
        tuned=False,
    ),
}
