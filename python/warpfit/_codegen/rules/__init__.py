"""How each covered ATen op is written as formulas. Importing a module registers its rules."""

from warpfit._codegen.rules import elementwise, indexing, movement, pooling, reductions
from warpfit._codegen.rules.table import CHECKED, SELECTIVE, VIEWS, Result, rule_for

__all__ = [
    "CHECKED",
    "SELECTIVE",
    "VIEWS",
    "Result",
    "elementwise",
    "indexing",
    "movement",
    "pooling",
    "reductions",
    "rule_for",
]
