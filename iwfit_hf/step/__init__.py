"""One optimizer step. `docs/layout.md` follows a row through it."""
