"""Runs: their folders, and training into them."""

from mechicl.store.fit import fit
from mechicl.store.garg import import_checkpoint
from mechicl.store.run import Run, load, open_run
