"""Holds the passes that rewrite the canonical graph. `pipelines.py` puts them in order."""
