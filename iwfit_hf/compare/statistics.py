"""Moved to `summary`."""

from .summary import *  # noqa: F403
