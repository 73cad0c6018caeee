"""How the layers of any backbone learn."""
