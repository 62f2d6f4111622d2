"""Recipes, curricula and the loop."""

from mechicl.training.curriculum import Curriculum
from mechicl.training.recipes import RECIPES
from mechicl.training.spec import RunSpec
from mechicl.training.trainer import Diverged, Trainer
