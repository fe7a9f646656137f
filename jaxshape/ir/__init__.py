"""The graph, and its ways to and from JAX."""

from jaxshape.ir import index_table as index_table  # fills the table
from jaxshape.ir import library_calls as library_calls  # registers the importers
