"""Holds a template to its PyTorch reference, for `warpfit check`."""
