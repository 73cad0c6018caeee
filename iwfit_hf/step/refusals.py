"""Moved to setup.py."""

from .setup import check_schedule  # noqa: F401
