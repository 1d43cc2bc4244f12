"""Writes each covered ATen op as formulas. Importing a module registers its rules in `table`."""

from warpfit._codegen.rules import elementwise, indexing, movement, pooling, reductions

__all__ = ["elementwise", "indexing", "movement", "pooling", "reductions"]
