"""Hooked models: the transformer, and a user's own module."""

from mechicl.model.architecture import Architecture
from mechicl.model.base import Model
from mechicl.model.blueprint import AnyBlueprint, Blueprint, Init
from mechicl.model.initialise import initialise
from mechicl.model.mixers import Mixer
from mechicl.model.origin import Origin
from mechicl.model.transformer import Transformer
