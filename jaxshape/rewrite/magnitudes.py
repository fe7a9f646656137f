"""Run-time tests of single operations, which compare the magnitudes of their operands and results.

Each test is a boolean scalar that is False on a NaN. `accuracy.py` decides which of them a region needs.
"""

import functools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxshape.analysis.sizes import is_static
from jaxshape.analysis.solves import SOLVES, read_solve
from jaxshape.analysis.structure import is_numeric
from jaxshape.analysis.views import long_axes
from jaxshape.ir.export import bind
from jaxshape.ir.graph import Node
from jaxshape.ir.indexing import indexing
from jaxshape.ir.properties import VIEWS, named, other_axes
from jaxshape.rewrite.editor import Editor

PRODUCTS = named("dot_general conv_general_dilated mul square integer_pow")

MAX_LOSS = 5  # by which a term may exceed the largest entry of its sum. The error grows by about as much
_MAX_LOSS_OF_FEW = 16  # for a sum of up to 3 entries, which are often small by chance
_ODDS = 1000  # against a row or column of random terms that cancels as far as is allowed
_MAX_AMPLIFICATION = 8  # of the rounding errors in a right-hand side, by a solve
_HEADROOM = 2.0**30  # above the smallest normal number, so that what is flushed to zero is below the last bit
_SMALL = 4096  # elements, up to which a vector is read whole
_SAMPLE = 256  # elements of a matrix
_WIDTH = 32  # of the longest axis that XLA reduces inside another kernel
_ROWS = 4  # of each factor, from which the size of the terms of a matrix product is estimated
_KEEP_SIZE = (VIEWS - {lax.slice_p}) | named("neg conj convert_element_type")


class Weighting(NamedTuple):
    """A product of a new intermediate value with weights."""

    product: Node
    weights: Node
    scaled: Node


def _once(test: Callable[..., Any]) -> Callable[..., Any]:
    """Caches a test for its nodes, since regions overlap."""

    @functools.wraps(test)
    def cached(self: "Magnitudes", *nodes: Any) -> Any:
        if (test, nodes) not in self.made:
            self.made[test, nodes] = test(self, *nodes)
        return self.made[test, nodes]

    return cached


class Magnitudes:
    """Makes tests of an editor's old nodes. Call its methods inside `tracing`."""

    def __init__(self, editor: Editor) -> None:
        self.editor, self.made, self._value = editor, dict[Any, Any](), editor.value
        self._is_partitioned = editor.context.is_partitioned  # if so, a test of a sharded value costs a transfer
        self._is_magnified = editor.context.magnifies_entries

    def count(self, node: Node) -> float:
        return self.editor.context.model.count(node.shape)

    def is_finite(self, node: Node, power: int = 1) -> Any:
        """Tests all entries. Those of a large array are summed, which XLA's library does on all cores."""
        x = self._value(node) if power == 1 else self._value(node) ** power
        return jnp.isfinite(jnp.sum(x) if self.count(node) > 16 * _SMALL else _largest(x))

    @_once
    def is_normal(self, product: Node) -> Any:
        """Tests that a product or quotient is far above the smallest normal number, or is zero because a factor is."""
        if product.primitive not in PRODUCTS:
            linear = product.inputs[0 if product.primitive is lax.div_p else -1]
            return (self._sampled(product) >= _least(product)) | (self._sampled(linear) == 0)
        left, right = self._sampled(product.inputs[0]), self._sampled(product.inputs[-1])
        return (left * right >= _least(product)) | (jnp.minimum(left, right) == 0)

    @_once
    def outweighs_underflow(self, *weightings: Weighting) -> Any:
        """Tests that entries which underflowed stay negligible when the largest weight multiplies them.

        Large weights are read only if what they multiply has an entry near zero. On several devices it must have none.
        """
        is_small = lambda x: x.product.primitive is lax.mul_p or self.count(x.weights) < self.count(x.scaled)
        is_clear = lambda x: _smallest(self._value(x.scaled)) >= jnp.finfo(x.scaled.dtype).tiny
        large = [x for x in weightings if not is_small(x)]
        if large and not self._is_partitioned:
            weights = map(self._value, dict.fromkeys(x.weights for x in large))
            largest = lambda *xs: functools.reduce(jnp.maximum, map(_largest_stored, xs))
            zero = lambda *xs: jnp.zeros_like(largest(*xs))
            bound = lax.cond(all_of(map(is_clear, large)), zero, largest, *weights)

        def passes(x: Weighting) -> Any:
            if self._is_partitioned and x in large:
                return is_clear(x)
            weight = bound if x in large else _largest(self._value(x.weights))
            is_outweighed = _least(x.product) * weight <= self._sampled(x.product)
            return is_outweighed & (weight <= _HEADROOM) if self._is_magnified else is_outweighed

        return all_of(passes(x) | (self._sampled(x.scaled) == 0) for x in weightings)

    @_once
    def keeps_its_terms(self, product: Node) -> Any:
        """Tests that the terms of a contraction or a reduction do not cancel."""
        return self.reaches(product, self._size_of_terms(product))

    @_once
    def keeps_its_updates(self, scatter: Node) -> Any:
        """Tests that the updates which a scatter adds up do not cancel."""
        return self.reaches(scatter, self.bound(scatter.producer.inputs[-1]))

    def keeps_terms(self, total: Node, terms: Sequence[Node], products: Iterable[Node]) -> Any:
        """Tests that the `terms` of a sum do not cancel, nor those that the `products` among them add up."""
        terms = sorted(terms, key=lambda x: sum(map(self.count, self._factors(x))))[:-1]  # one cannot be large alone
        largest = sum([*map(self.bound, terms), *map(self._size_of_terms, products)])
        passed = jnp.isfinite(largest) & self.reaches(total, largest)
        return passed & self._keeps_slices(total, terms) if self._is_magnified else passed

    def _keeps_slices(self, total: Node, terms: Sequence[Node]) -> Any:
        """Tests each row and each column of a sum by itself. Short ones may lose more, as they do by chance."""
        x, passed = self._value(total), jnp.asarray(True)
        sizes = jnp.broadcast_to(sum(jnp.abs(self._value(term)) for term in terms), x.shape)
        for axis, size in enumerate(x.shape):
            slices, others = self.editor.context.model.count([size]), other_axes(x.ndim, [axis])
            if slices > 1 and self.count(total):
                loss = max(MAX_LOSS, (_ODDS * slices) ** (slices / self.count(total)))
                passed &= jnp.all(lax.reduce_max(jnp.abs(x), others) >= lax.reduce_max(sizes, others) / loss)
        return passed

    def damps_errors(self, solution: Node) -> Any:
        """Tests that a solve does not amplify the errors of its right-hand side.

        One more right-hand side stands for those errors. It is as large as the others, with irregular signs.
        """
        value = self._value(solution)
        *factors, rhs = value.inputs
        if solution.primitive in SOLVES:
            solve = read_solve(value)
            errors = solve.on(_noise_like(rhs, solve.axis, solve.free_axes), solve.axes).emit()
        else:
            errors = bind(solution, [*factors, _noise_like(rhs, rhs.ndim - 2, [rhs.ndim - 1])])
        return _largest(errors) / _MAX_AMPLIFICATION <= _largest(value)

    def reaches(self, node: Node, size: Any) -> Any:
        """Tests that some entry is within the allowed loss of `size`. All are read only if none in the sample is."""
        x, level = self._value(node), size / (MAX_LOSS if self.count(node) > 3 else _MAX_LOSS_OF_FEW)
        in_sample = self._sampled(node) >= level
        return _or_else(in_sample, lambda x, level: _largest(x) >= level, x, level) if self._is_large(x) else in_sample

    def bound(self, node: Node) -> Any:
        """Returns the largest magnitude. That of an outer product is read from its factors."""
        return math.prod(_largest(self._value(x)) for x in self._factors(node))

    def _factors(self, node: Node) -> list[Node]:
        node = behind_views(node)
        if node.primitive is lax.mul_p:
            factors = [x for operand in node.inputs for x in self._factors(operand)]
            if math.prod(map(self.count, factors)) <= self.count(node):
                return factors
        return [node]

    def _sampled(self, node: Node) -> Any:
        """Returns the largest magnitude in a sample of the entries."""
        x = self._value(behind_views(node))
        if self._is_large(x):
            *others, longest = sorted(long_axes(x), key=x.shape.__getitem__)
            rows = max(round((_SAMPLE / _WIDTH) ** (1 / max(len(others), 1))), 2)
            x = _strided(x, dict.fromkeys(others, rows) | {longest: _WIDTH if others else _SMALL})
        return _largest(x)

    def _is_large(self, x: Any) -> bool:
        """Whether it is worth sampling. A strided slice of a sharded axis would move data."""
        is_local = is_static(x.shape) and not self._is_partitioned
        return is_local and x.size > (_SAMPLE if len(long_axes(x)) > 1 else _SMALL)

    def _size_of_terms(self, product: Node) -> Any:
        """Returns the 2-norm of the terms that a product sums. Its rounding error is in proportion to that."""
        squares = []
        for side, x in enumerate(map(self._value, product.inputs)):
            free = indexing(product).free(side) if product.primitive is lax.dot_general_p else []
            if self._is_large(x):
                x = _strided(x, dict.fromkeys(free, _ROWS))
            square = jnp.square(jnp.abs(x)).astype(product.dtype)
            squares.append(square.mean(free, keepdims=True) if self._is_partitioned else square)
        return jnp.sqrt(_largest(bind(product, squares)))


def all_of(tests: Iterable[Any]) -> Any:
    return functools.reduce(operator.and_, map(jnp.asarray, tests))


def behind_views(node: Node) -> Node:
    """The array whose magnitudes `node` only moves or copies."""
    while node.primitive in _KEEP_SIZE and is_inexact(node.inputs[0]):
        node = node.inputs[0]
    return node


def is_inexact(node: Node) -> bool:
    return not node.has_results and is_numeric(node) and bool(jnp.issubdtype(node.dtype, jnp.inexact))


def _or_else(quick: Any, thorough: Callable[..., Any], *operands: Any) -> Any:
    """Returns `quick | thorough(*operands)`, and runs the second test only if the first fails."""
    return lax.cond(quick, lambda *_: quick, thorough, *operands)


def _noise_like(x: Any, axis: int, others: Sequence[int]) -> Any:
    """Returns the largest magnitudes over the other axes, times pseudorandom weights in [-1, 1] along `axis`."""
    sizes = jnp.abs(x).max(tuple(others), keepdims=True, initial=0)
    places = lax.broadcasted_iota(jnp.uint32, sizes.shape, axis) + 1
    hashed = lax.bitcast_convert_type(places * places * jnp.uint32(0x9E3779B1), jnp.int32)
    return (sizes * (hashed.astype(sizes.dtype) / 2.0**31)).astype(x.dtype)


def _strided(x: Any, counts: dict[int, int]) -> Any:
    """Samples up to `counts[axis]` evenly spaced places of each axis. Odd strides avoid lining up with blocks."""
    strides = [math.ceil(size / counts[axis]) | 1 if axis in counts else 1 for axis, size in enumerate(x.shape)]
    return lax.slice(x, (0,) * x.ndim, x.shape, strides)


def _largest(x: Any) -> Any:
    """Returns the largest magnitude, or NaN if there is one."""
    is_fused = is_static(x.shape) and x.size and max(x.shape, default=0) <= _WIDTH
    return _from_bits(lax.reduce_max(_bits(x), range(x.ndim)) if is_fused else _extremes(_bits(x))[1])


def _largest_stored(x: Any) -> Any:
    """Returns the largest magnitude of an array in memory. XLA's library reduces that, so nothing is compiled."""
    return jnp.maximum(x.max(initial=0), -x.min(initial=0)) if x.dtype.kind == "f" else _largest(x)


def _smallest(x: Any) -> Any:
    return _from_bits(_extremes(_bits(x))[0])


def _extremes(bits: Any) -> tuple[Any, Any]:
    """Returns the least and the greatest of some integers that are not negative.

    XLA makes one kernel of a reduction with two results, and three of one with a single result. So each of these
    depends on both.
    """
    starts = lax.full_like(bits, jnp.iinfo(bits.dtype).max, shape=()), lax.full_like(bits, 0, shape=())
    low, high = lax.reduce((bits, bits), starts, _both, range(bits.ndim))
    return lax.min(low, high), lax.max(high, lax.min(low, starts[1]))


def _both(a: Any, b: Any) -> tuple[Any, Any]:
    return lax.min(a[0], b[0]), lax.max(a[1], b[1])


def _bits(x: Any) -> Any:
    """Returns the magnitudes as integers of the same order, which are compared several times faster."""
    sizes = jnp.abs(x if jnp.issubdtype(x.dtype, jnp.inexact) else x.astype(jnp.float32))
    sizes = sizes.astype(jnp.float32) if sizes.dtype.itemsize < 4 else sizes
    return lax.bitcast_convert_type(sizes, np.dtype(f"i{sizes.dtype.itemsize}"))


def _from_bits(bits: Any) -> Any:
    return lax.bitcast_convert_type(bits, np.dtype(f"f{bits.dtype.itemsize}"))


def _least(node: Node) -> Any:
    return jnp.finfo(node.dtype).tiny * jnp.finfo(node.dtype).dtype.type(_HEADROOM)
