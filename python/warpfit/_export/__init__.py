"""Turns a PyTorch function into a plan for the C library, in which every step is a template."""
