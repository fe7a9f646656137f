"""The memory that library kernels take beside their operands and results."""

from collections.abc import Container, Sequence

import jax.numpy as jnp
from jax import lax

from jaxshape import compat
from jaxshape.analysis.cached import analysis
from jaxshape.analysis.nbytes import bytes_of
from jaxshape.compat import Aval
from jaxshape.compat.hlo import Array
from jaxshape.compat.jaxprs import bodies
from jaxshape.compat.workspace import KERNELS, Kernel, concurrent_bytes, kernel_bytes
from jaxshape.ir.builder import body_graph
from jaxshape.ir.graph import Graph, Node
from jaxshape.ir.index_table import convolution_axes
from jaxshape.ir.indexing import indexing
from jaxshape.ir.properties import named


def kernel_workspace(graph: Graph) -> int:
    """Returns the most bytes that sorts, FFTs, LAPACK and foreign calls allocate at one time on CPU, in bodies too."""
    return concurrent_bytes((node, node.inputs, _kernel_workspace(node)) for node in graph.nodes)


@analysis
def _kernel_workspace(node: Node) -> int:
    primitive, params = node.operation
    is_known = primitive.name in KERNELS and primitive in named(primitive.name)
    if not is_known and not primitive.name.endswith(("callback", "ffi_call")):
        return max((kernel_workspace(body_graph(body)) for body in bodies(params)), default=0)
    operands = _arrays([x.aval for x in node.inputs])
    if not is_known:
        return kernel_bytes(Kernel("unknown", operands, _arrays(node.avals)))
    rank = len(operands[0].shape)
    axis = next((params[name] for name in ("dimension", "axis", "reduction_dimension") if name in params), -1)
    axes = range(rank - len(params["fft_lengths"]), rank) if "fft_lengths" in params else [axis]
    return kernel_bytes(Kernel(primitive.name, operands, _arrays(node.avals), axes))


def _arrays(avals: Sequence[Aval]) -> list[Array]:
    arrays = filter(compat.is_array, avals)
    return [Array(x.shape, compat.itemsize(x.dtype), jnp.issubdtype(x.dtype, jnp.integer)) for x in arrays]


def workspace_bytes(node: Node, views: Container[Node]) -> int:
    """Estimates the temporary bytes of a product or a convolution.

    On CPU, XLA copies each array whose axes are out of order.
    """
    primitive = node.operation[0]
    if primitive is lax.dot_general_p:
        return _product(node.unwrapped, views)
    if primitive is lax.conv_general_dilated_p:
        return _convolution(node.unwrapped)
    return bytes_of(node.aval) if primitive.name == "solve" else 0  # it permutes the rows of its right-hand side


def _product(node: Node, views: Container[Node]) -> int:
    total, found = 0, indexing(node)
    for is_right, operand in enumerate(node.inputs):
        first, free, summed = found.batch(is_right), found.free(is_right), found.reduced(is_right)
        orders = [first + free + summed]
        if is_right or node.ndim <= len(first) + 1:  # a product with a vector reads its matrix either way
            orders.append(first + summed + free)
        if operand in views and operand.primitive is lax.transpose_p:
            orders = [order[::-1] for order in orders]
        is_transposed = total and summed[:1] == [0]  # summing over the rows of both repacks both
        if is_transposed or not any(_is_in_order(operand, order) for order in orders):
            total += bytes_of(operand.aval)
    return total


def _convolution(node: Node) -> int:
    (batch, features, space), (outputs, inputs, window), (rows, channels, extent) = convolution_axes(node)
    orders = [batch, *space, features], [*window, inputs, outputs], [rows, *extent, channels]
    copied = [x for x, order in zip((*node.inputs, node), orders, strict=True) if not _is_in_order(x, order)]
    return sum(bytes_of(x.aval) for x in (*copied, *node.inputs))  # the kernel also packs both operands


def _is_in_order(array: Node, axes: list[int]) -> bool:
    long = [axis for axis in axes if array.shape[axis] != 1]
    return long == sorted(long)
