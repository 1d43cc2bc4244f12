"""Keeps the path by which the modules that `warpfit optimize` delivers import warpfit."""
