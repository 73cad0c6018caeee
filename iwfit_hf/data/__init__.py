"""Users' files, their labels and splits, and the built-in sample."""
