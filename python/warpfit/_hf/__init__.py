"""Holds all that warpfit knows of Transformers and of the libraries around it."""
