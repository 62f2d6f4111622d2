"""Specs, recipes, optimisers, curricula and the loop."""

from mechicl.training.callbacks import Callback, Status
from mechicl.training.clamps import Clamps
from mechicl.training.curriculum import Curriculum
from mechicl.training.optimizers import Optimizer
from mechicl.training.presets import PRESETS
from mechicl.training.recipes import RECIPES
from mechicl.training.schedules import Schedule
from mechicl.training.settings import make_spec
from mechicl.training.spec import RunSpec
from mechicl.training.trainer import Diverged, Trainer
