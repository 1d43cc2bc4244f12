"""Holds the pipelines from a call to a running plan: layer, decode, Dynamo and export."""
