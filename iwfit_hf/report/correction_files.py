"""Moved to `corrections`."""

from .corrections import read_corrections  # noqa: F401
