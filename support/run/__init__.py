"""What surrounds a training loop, and what its folder holds."""
