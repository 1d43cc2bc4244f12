"""Finds the samples in a batch, and whether a model can keep them apart in one row."""
