"""Moved to checkpoints.py."""

from ..checkpoints import STATE_FILE, check_checkpoint_files, last_complete_checkpoint  # noqa: F401
