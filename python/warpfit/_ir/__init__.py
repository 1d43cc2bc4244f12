"""Defines the graph that all pipelines rewrite, its rule engine, and the plan that it becomes."""
