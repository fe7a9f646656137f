"""Write the maths as the textbook does, and get what an expert would have tuned."""

from jaxshape import equinox, nnx
from jaxshape.api.compare import compare
from jaxshape.api.explain import explain, plan
from jaxshape.api.magic import load_ipython_extension as load_ipython_extension
from jaxshape.api.optimize import optimize
from jaxshape.api.transform import keep, transform
from jaxshape.report.comparison import Comparison
from jaxshape.report.plan import Plan
from jaxshape.report.report import Report
from jaxshape.rewrite.errors import MismatchError, OptimizationWarning
from jaxshape.rewrite.rule import rule
from jaxshape.runtime.remap import remap
from jaxshape.runtime.shards import merge_shards, split_shards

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
