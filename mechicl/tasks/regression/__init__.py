"""Regression: a function class, two distributions and a label map."""
