"""Moved to `tables`."""

from .tables import *  # noqa: F403
