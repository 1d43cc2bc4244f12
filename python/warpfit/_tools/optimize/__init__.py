"""Profiles, fuses, measures and delivers a model, for `warpfit optimize`."""
