"""How much each row counts."""
