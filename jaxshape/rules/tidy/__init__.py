"""Rules that simplify broadcasts, reshapes, slices, joins and constants, so that other rules see through them."""

import functools

from jaxshape.rewrite.rule import rule

# Declares a rule that changes no value, and gains no time by itself: XLA would do the same.
tidying_rule = functools.partial(rule, numerics="exact", gain="none")
