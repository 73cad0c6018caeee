"""Moved to `labels`."""

from .labels import *  # noqa: F403
