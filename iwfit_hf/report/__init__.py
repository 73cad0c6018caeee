"""The table and the page about a run's rows."""
