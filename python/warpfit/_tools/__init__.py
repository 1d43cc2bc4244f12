"""Implements the `warpfit` command. Nothing else in the package imports from here."""
