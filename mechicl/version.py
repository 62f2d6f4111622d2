"""Kept here, and not only in the metadata, so that a copy which is not installed can train."""

__version__ = "0.1.0.dev0"
