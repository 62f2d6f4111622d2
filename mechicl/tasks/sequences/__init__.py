"""Sequences of symbols, scored by cross-entropy."""
