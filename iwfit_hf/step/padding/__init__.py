"""Skipping padding: a step's rows are run in pieces of like length, wherever that leaves the result unchanged."""
