"""Skips padding inside a model's forward pass, wherever that is exact by construction.

On entering the stack of layers, a batch of shape (batch, width, ...) is *packed* into one sequence of shape
(1, tokens, ...) that lacks most of the padding. After the last layer it is unpacked again. Attention runs on *groups*,
which are rows of similar length at one width. A batch that is not packed is said to run *whole*.

`skipping.py` has the entry points. `eligibility.py` decides for a model, `planning.py` for a batch, and `attention.py`
runs the layers. To add an architecture, list it in `eligibility.py`. `cpu.py` has what else saves time on a CPU.
"""

from .skipping import PackedLogits, packed_logits, skipping_padding

__all__ = ["PackedLogits", "packed_logits", "skipping_padding"]
