"""Write the maths as the textbook does, and get what an expert would have tuned."""

from jaxshape import equinox, nnx
from jaxshape.api.entry import (
    Comparison,
    Plan,
    Report,
    compare,
    explain,
    keep,
    merge_shards,
    optimize,
    plan,
    remap,
    split_shards,
    transform,
)
from jaxshape.api.entry import load_ipython_extension as load_ipython_extension
from jaxshape.rewrite.errors import MismatchError, OptimizationWarning
from jaxshape.rewrite.rule import rule

__all__ = [
    "Comparison",
    "MismatchError",
    "OptimizationWarning",
    "Plan",
    "Report",
    "compare",
    "equinox",
    "explain",
    "keep",
    "merge_shards",
    "nnx",
    "optimize",
    "plan",
    "remap",
    "rule",
    "split_shards",
    "transform",
]
