"""Finds the workload of a Transformers model from its config alone, for `warpfit prewarm`."""
