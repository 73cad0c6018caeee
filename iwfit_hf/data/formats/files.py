"""Moved to `data.files`."""

from ..files import *  # noqa: F403
