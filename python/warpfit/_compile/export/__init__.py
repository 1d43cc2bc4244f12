"""Compiles a whole module without Dynamo, for `warpfit optimize` to deliver."""
