"""`iwfit compare`: several methods over several seeds, and whether they differ."""
