"""Runs the calls of a function, such as the `forward` of a layer, as guarded programs."""
