"""Runs `generate()` with one graph replay for each token."""
