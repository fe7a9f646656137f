"""The memory that products and convolutions take beside their operands and results."""

from collections.abc import Container, Sequence

from jax import lax

from jaxshape.ir.graph import Node
from jaxshape.ir.properties import other_axes
from jaxshape.memory.sizes import bytes_of

Axes = Sequence[int]


def workspace_bytes(node: Node, views: Container[Node]) -> int:
    """An estimate, from what XLA does on CPU: it copies each array whose axes are not in its kernel's order."""
    primitive, params = node.operation
    if primitive is lax.dot_general_p:
        return _product(node, views, *params["dimension_numbers"])
    if primitive is lax.conv_general_dilated_p:
        return _convolution(node, params["dimension_numbers"])
    return 0


def _product(node: Node, views: Container[Node], contracted: Sequence[Axes], batch: Sequence[Axes]) -> int:
    total = 0
    for is_right, operand in enumerate(node.inputs):
        first, summed = list(batch[is_right]), list(contracted[is_right])
        free = other_axes(operand.ndim, first, summed)
        orders = [first + free + summed]
        if is_right or node.ndim <= len(first) + 1:  # a product with a vector reads its matrix either way
            orders.append(first + summed + free)
        if operand in views and operand.primitive is lax.transpose_p:
            orders = [order[::-1] for order in orders]
        is_transposed = total and summed[:1] == [0]  # summing over the rows of both repacks both
        if is_transposed or not any(_is_in_order(operand, order) for order in orders):
            total += bytes_of(operand.aval)
    return total


def _convolution(node: Node, numbers: lax.ConvDimensionNumbers) -> int:
    (batch, features, *space), (outputs, inputs, *window), (rows, channels, *extent) = numbers
    orders = [batch, *space, features], [*window, inputs, outputs], [rows, *extent, channels]
    copied = [x for x, order in zip((*node.inputs, node), orders, strict=True) if not _is_in_order(x, order)]
    return sum(bytes_of(x.aval) for x in (*copied, *node.inputs))  # the kernel also packs both operands


def _is_in_order(array: Node, axes: list[int]) -> bool:
    long = [axis for axis in axes if array.shape[axis] != 1]
    return long == sorted(long)
