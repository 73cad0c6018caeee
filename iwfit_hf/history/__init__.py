"""What training has seen of each row."""
