"""Captures and replays CUDA Graphs: one core, and a short policy for each kind of caller."""
