"""Reads sums of products as tensor networks, whatever their spelling, and evaluates them in the cheapest order.

definitions.py, selections.py,  what one operation means, as a term over its operands
blocks.py
terms.py                        terms, and how one is put into another
regions.py, cancellation.py     which operations merge into one term, and which sums a product may go into
separation.py                   how a sum of sparse matrices that meet becomes such a sum
planner.py, steps.py            the cheapest way to evaluate a term, from the steps that there are
novelty.py                      whether a plan makes products that the program does not, and so needs a check
reorder.py                      the rule: which shared values to give up, and which plans to take
linear_maps.py                  a second rule, for linear work that no term can hold
in_loops.py                     a third, for products that were multiplied out for a loop
rotations.py                    a fourth, for an identity with a few entries set at any places
long_sums.py                    keeps XLA from adding a plan's long sums term by term
"""
