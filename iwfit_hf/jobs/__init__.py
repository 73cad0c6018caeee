"""The jobs of `iwfit train`, `ulmfit` and `predict`, as stages that take and return values."""
