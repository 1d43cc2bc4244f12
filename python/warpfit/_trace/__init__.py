"""Traces a Python call to a graph, with guards that say for which other calls the graph holds."""
