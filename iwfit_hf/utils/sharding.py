"""Moved to workarounds.py."""

from .workarounds import gathered_parameters, is_sharded  # noqa: F401
