"""The weighted optimizer step. Start at `optimizer_step.py`, which follows a row through it.

`run.py` holds what lasts for a whole run, and `scoring.py` splits a model's loss by row, by one of `tasks.py`.
`history/__init__.py` defines the terms row, filler, slot and stream. A *preview* is a forward pass without gradients,
which gives a step's weights before its first backward pass.
"""
