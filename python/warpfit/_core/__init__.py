"""Holds the native runtime and the bookkeeping of a process. Nothing here imports PyTorch."""
