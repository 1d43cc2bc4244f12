"""Exports a model for the C library, and checks the result against PyTorch."""
