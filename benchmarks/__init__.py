"""Measurements of warpfit beside its peers. Each run's docstring gives its method."""
