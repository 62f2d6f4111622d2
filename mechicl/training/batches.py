"""A run's training data, which depends only on its spec, the step, the stage and the device."""

import torch

from mechicl.seeding import Stream, generator
from mechicl.tasks import Prompts
from mechicl.training.curriculum import Stage
from mechicl.training.spec import RunSpec

# A draw launches as many kernels whatever its size, so on a GPU one draw serves many steps.
# Stored runs are redrawn by this rule, which makes it a part of the run format.
PROMPTS_AT_ONCE = {"cuda": 1024}


class Batches:
    """`first` is where in the seed's stream step 0 reads. Step n reads no further than n on."""

    def __init__(self, spec: RunSpec, device: torch.device, first: int = 0) -> None:
        self.spec, self.device, self.first = spec, device, first
        self.steps_at_once = max(1, PROMPTS_AT_ONCE.get(device.type, 0) // spec.batch_size)
        self._latest: dict[tuple[int, Stage], Prompts] = {}

    def at(self, step: int, stage: Stage) -> Prompts:
        spec, place = self.spec, step % self.steps_at_once
        index = self.first + step - place
        if (index, stage) not in self._latest:
            rng = generator(Stream.TRAIN, spec.seed, index, self.device)
            count = self.steps_at_once * spec.batch_size
            prompts = spec.task.sample(count, rng, points=stage.points, dim=stage.dim)
            self._latest = {(index, stage): prompts}
        return self._latest[index, stage][place * spec.batch_size : (place + 1) * spec.batch_size]
