"""Instance weighting: how much each training row counts in its optimizer step.

A row's weight is computed in `Weigher.weigh` (`weigher.py`), as (metric + ε) × its fixed weights.

- The metric comes from a rule in `rules.py`, which also says how to add a rule.
- Fixed weights are known before training, and come from `fixed.py`.

`step/optimizer_step.py` calls the weigher, and normalizes the weights within each step.
"""
