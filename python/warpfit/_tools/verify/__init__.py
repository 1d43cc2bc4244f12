"""Compares each replaced part of a job with stock, for `warpfit run --verify`."""
