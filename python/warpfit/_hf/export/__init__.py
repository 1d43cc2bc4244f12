"""Presents the models of Transformers to an export."""
