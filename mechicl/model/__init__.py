"""The hooked transformer."""

from mechicl.model.architecture import Architecture
from mechicl.model.initialise import initialise
from mechicl.model.origin import Origin
from mechicl.model.transformer import Transformer
