"""Holds every private name of PyTorch that warpfit uses, and what differs between its releases."""
