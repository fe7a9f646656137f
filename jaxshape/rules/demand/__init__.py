"""Computes only the part of a value that its readers use.

walk.py           follows demands back through the graph, then builds, weighs and splices in the result
rows.py           the demand for some rows: a slice, or a gather along one axis
entries.py        the demand for some entries: a gather along several axes, such as a diagonal
thin_products.py  the demand for a few weighted sums of rows: a product with a vector or a thin matrix
skipping.py       makes demands of known zeros: it slices the operands of a product where another is nonzero
"""
