"""Run folders: reading, writing and importing them."""

from mechicl.store.garg import import_checkpoint
from mechicl.store.run import Run, load, open_run
