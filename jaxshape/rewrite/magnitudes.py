"""Run-time tests of single operations, which compare the magnitudes of their operands and results.

Each fails on a NaN. `accuracy.py` decides which of them a region needs. A sample can show that an array is large, but
not that it is small or zero. So most tests have a quick part, which ordinary data passes, and a thorough one.
"""

import functools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxshape import compat
from jaxshape.analysis.sizes import is_static
from jaxshape.analysis.solves import SOLVES, read_solve
from jaxshape.analysis.structure import is_numeric
from jaxshape.analysis.views import long_axes
from jaxshape.backends.cost import is_stored
from jaxshape.ir.checked import Fallback, checked_p
from jaxshape.ir.export import bind
from jaxshape.ir.graph import Node
from jaxshape.ir.indexing import indexing
from jaxshape.ir.properties import VIEWS, named, other_axes
from jaxshape.rewrite.editor import Editor

PRODUCTS = named("dot_general conv_general_dilated mul square integer_pow")

MAX_LOSS = 5  # by which a term may exceed the largest entry of its sum. The error grows by about as much
_MAX_LOSS_OF_FEW = 16  # for a sum of up to 3 entries, which are often small by chance
_ODDS = 10_000  # against a row or column of random terms that cancels as far as is allowed
_MAX_AMPLIFICATION = 8  # of the rounding errors in a right-hand side, by a solve
_HEADROOM = 2.0**30  # above the smallest normal number, so that what is flushed to zero is below the last bit
_SMALL = 4096  # elements, up to which a vector is read whole
_SAMPLE = 256  # elements of a matrix
_WIDTH = 32  # of the longest axis that XLA reduces inside another kernel
_ROWS = 8  # of each factor or sum, from which the size of its terms is estimated
_KEEP_SIZE = (VIEWS - {lax.slice_p}) | named("neg conj convert_element_type")


class Test(NamedTuple):
    """Passes if `quick` is true, or else if `thorough()` is. Both are boolean scalars."""

    quick: Any
    thorough: Callable[[], Any] | None = None


def all_pass(tests: Sequence[Test]) -> Any:
    """Returns whether all the tests pass. The thorough parts are themselves the fallback of the quick ones."""
    every = lambda values: functools.reduce(operator.and_, map(jnp.asarray, values))
    passed, staged = [x.quick for x in tests if not x.thorough], [(x.quick, x.thorough) for x in tests if x.thorough]
    if staged:
        quick = every(quick for quick, _ in staged)
        jaxpr, read = compat.trace(lambda: [every(quick | thorough() for quick, thorough in staged)], [])
        passed += checked_p.bind(quick, quick, *read, fallback=Fallback(jaxpr))
    return every(passed)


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
        self.editor, self.made, self._value = editor, dict[Any, Test](), editor.value
        # On several devices a sample would move data, and so would a test of any sharded value.
        self._is_partitioned = editor.context.is_partitioned

    def count(self, node: Node) -> float:
        return self.editor.context.model.count(node.shape)

    def is_finite(self, node: Node, power: int = 1) -> Test:
        """Tests all entries. Those of a large array are summed, which XLA's library does on all cores."""
        x = self._value(node) if power == 1 else self._value(node) ** power
        return Test(jnp.isfinite(jnp.sum(x) if self.count(node) > 16 * _SMALL else _largest(x)))

    @_once
    def is_normal(self, product: Node) -> Test:
        """Tests that a product or quotient is far above the smallest normal number, or is zero because a factor is."""
        if product.primitive not in PRODUCTS:
            size, linear = map(self._size, (product, product.inputs[0 if product.primitive is lax.div_p else -1]))
            thorough = lambda: (size() >= _least(product)) | (linear() == 0)
        else:
            left, right = self._size(product.inputs[0]), self._size(product.inputs[-1])
            thorough = lambda: (left() * right() >= _least(product)) | (jnp.minimum(left(), right()) == 0)
        return self._staged(lambda: self._sampled(product) >= _least(product), thorough)

    @_once
    def outweighs_underflow(self, product: Node, weights: Node, scaled: Node, is_read: bool) -> Test:
        """Tests that entries of `scaled` which underflowed stay negligible when the largest weight multiplies them.

        If the result `is_read`, they must stay tiny too, since the reader may be a logarithm.
        """
        weight, size, own = map(self._size, (weights, product, scaled))
        is_clear = lambda: _smallest(self._value(scaled)) >= jnp.finfo(scaled.dtype).tiny

        def is_outweighed(weight: Any, size: Any) -> Any:
            return (_least(product) * weight <= size) & (weight <= _HEADROOM if is_read else True)

        thorough = lambda: is_outweighed(weight(), size()) | (own() == 0)
        if product.primitive is lax.mul_p or (self.count(weights) < self.count(scaled) and not self._is_partitioned):
            is_costly = self.count(weights) == self.count(product) and not is_stored(weights, self.editor.graph)
            largest = weight if is_costly else lambda: _largest(self._value(weights))
            return self._staged(lambda: is_outweighed(largest(), self._sampled(product)), thorough)
        return Test(is_clear() | (own() == 0)) if self._is_partitioned else Test(is_clear(), thorough)

    @_once
    def keeps_its_terms(self, product: Node) -> Test:
        """Tests that the terms of a contraction or a reduction do not cancel."""
        return self.reaches(product, 0, [product])

    @_once
    def keeps_its_updates(self, scatter: Node) -> Test:
        """Tests that the updates which a scatter adds up do not cancel."""
        return self.reaches(scatter, self.bound(scatter.producer.inputs[-1]))

    def keeps_terms(self, total: Node, terms: list[Node], products: list[Node], is_read: bool) -> Iterator[Test]:
        """Yields tests that the `terms` of a sum do not cancel, nor those that the `products` among them add up.

        If the result `is_read`, a reader may magnify any row or column, so each is tested by itself too.
        """
        *others, dense = sorted(terms, key=lambda x: sum(map(self.count, self._factors(x))))
        yield self.reaches(total, sum(map(self.bound, others)), products)  # one term cannot be large alone
        if is_read and self.count(total) > 1:
            x, term = self._value(total), self._value(dense)
            slices = functools.partial(self._keeps_slices, x, term)
            yield self._staged(lambda: slices(_ROWS if self._is_large(x) else None), lambda: slices(None))

    def _keeps_slices(self, total: Any, term: Any, sample: int | None) -> Any:
        """Tests that no row or column of a sum is much smaller than that of one term. `sample` limits their length.

        Short ones get a looser bound, since they often cancel by chance.
        """
        count, passed = self.editor.context.model.count, jnp.asarray(True)
        for axis in long_axes(total):
            others, pair = other_axes(total.ndim, [axis]), jnp.broadcast_arrays(total, term)
            pair = [_first(x, sample, others) if sample else x for x in pair]
            slices = count([total.shape[axis]])
            loss = max(MAX_LOSS, (_ODDS * slices) ** (slices / max(count(pair[0].shape), slices)))
            sums, terms = _greatest(_bits(pair[0]), _bits(pair[1]), others)
            passed &= jnp.all(_from_bits(sums) >= _from_bits(terms) / loss)
        return passed

    def damps_errors(self, solution: Node) -> Test:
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
        return Test(_largest(errors) / _MAX_AMPLIFICATION <= _largest(value))

    def reaches(self, node: Node, size: Any, products: Sequence[Node] = ()) -> Test:
        """Tests that some entry is within the allowed loss of `size` plus the size of the terms of the `products`."""
        loss = MAX_LOSS if self.count(node) > 3 else _MAX_LOSS_OF_FEW
        is_within = lambda largest, terms: jnp.isfinite(total := sum(terms, size)) & (largest >= total / loss)
        x, squares = self._value(node), list(map(self._sampled_squares, products))
        if not products and not self._is_large(x):
            return Test(is_within(_largest(x), ()))
        are_in_range = [(square >= _least(square)) & jnp.isfinite(square) for square in squares]
        norms, bounds = list(map(jnp.sqrt, squares)), list(map(self._bound_on_terms, products))
        quick = lambda: functools.reduce(operator.and_, are_in_range, is_within(self._sampled(node), norms))
        terms = lambda: map(jnp.where, are_in_range, norms, (bound() for bound in bounds))
        return self._staged(quick, lambda: is_within(_largest(x), terms()))

    def _staged(self, quick: Callable[[], Any], thorough: Callable[[], Any]) -> Test:
        return Test(thorough()) if self._is_partitioned else Test(quick(), thorough)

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

    def _size(self, node: Node) -> Callable[[], Any]:
        """Returns a function for a thorough test, which gives the largest magnitude.

        A large array that XLA does not store is only sampled, or it would have to be stored for that test.
        """
        x = self._value(node := behind_views(node))
        if self._is_large(x) and not is_stored(node, self.editor.graph):
            sampled = self._sampled(node)
            return lambda: sampled
        return lambda: _largest(x)

    def _sampled(self, node: Node) -> Any:
        """Returns the largest magnitude in a sample of the entries."""
        x = self._value(behind_views(node))
        if self._is_large(x):
            *others, longest = sorted(long_axes(x), key=x.shape.__getitem__)
            rows = max(round((_SAMPLE / _WIDTH) ** (1 / max(len(others), 1))), 2)
            x = _strided(x, dict.fromkeys(others, rows) | {longest: _WIDTH if others else _SMALL})
        return _largest(x)

    def _is_large(self, x: Any) -> bool:
        """Whether it is worth sampling."""
        is_local = is_static(x.shape) and not self._is_partitioned
        return is_local and x.size > (_SAMPLE if len(long_axes(x)) > 1 else _SMALL)

    def _bound_on_terms(self, product: Node) -> Callable[[], Any]:
        """Returns a function that bounds the 2-norm of the terms that a product sums. It takes no squares."""
        sizes, first = list(map(self._size, product.inputs)), product.inputs[0]
        terms = self.editor.context.model.count(first.shape[axis] for axis in indexing(product).reduced())
        return lambda: math.prod(size() for size in sizes) * math.sqrt(terms)

    def _sampled_squares(self, product: Node) -> Any:
        """Returns the largest sum of squared terms, over a few rows and columns of a product.

        Its rounding error is in proportion to the root of that.
        """
        sample = lambda x, side: _strided(x, dict.fromkeys(_free_axes(product, side), _ROWS // 2))
        operands = [sample(x, at) if self._is_large(x) else x for at, x in enumerate(map(self._value, product.inputs))]
        squares = [jnp.square(jnp.abs(x)).astype(product.dtype) for x in operands]
        if self._is_partitioned:
            squares = [x.mean(_free_axes(product, side), keepdims=True) for side, x in enumerate(squares)]
        return _largest(bind(product, squares))


def behind_views(node: Node) -> Node:
    """The array whose magnitudes `node` only moves or copies."""
    while node.primitive in _KEEP_SIZE and is_inexact(node.inputs[0]):
        node = node.inputs[0]
    return node


def is_inexact(node: Node) -> bool:
    return not node.has_results and is_numeric(node) and bool(jnp.issubdtype(node.dtype, jnp.inexact))


def _free_axes(product: Node, side: int) -> list[int]:
    return indexing(product).free(side) if product.primitive is lax.dot_general_p else []


def _first(x: Any, count: int, axes: Sequence[int]) -> Any:
    return lax.slice(x, (0,) * x.ndim, [min(size, count) if at in axes else size for at, size in enumerate(x.shape)])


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
    is_narrow = is_static(x.shape) and x.size and max(x.shape, default=0) <= _WIDTH
    return _from_bits(lax.reduce_max(_bits(x), range(x.ndim)) if is_narrow else _extremes(_bits(x))[1])


def _smallest(x: Any) -> Any:
    return _from_bits(_extremes(_bits(x))[0])


def _extremes(bits: Any) -> tuple[Any, Any]:
    """Returns the least and the greatest of some integers that are not negative.

    XLA makes one kernel of a reduction with two results, and three of one with a single result. So each of these
    depends on both.
    """
    starts = lax.full_like(bits, jnp.iinfo(bits.dtype).max, shape=()), lax.full_like(bits, 0, shape=())
    low, high = lax.reduce((bits, bits), starts, _least_and_greatest, range(bits.ndim))
    return lax.min(low, high), lax.max(high, lax.min(low, starts[1]))


def _greatest(a: Any, b: Any, axes: Sequence[int]) -> tuple[Any, Any]:
    """Returns the maxima of two arrays of such integers along some axes, from one kernel."""
    return lax.reduce((a, b), (lax.full_like(a, 0, shape=()), lax.full_like(b, 0, shape=())), _both_greatest, axes)


def _both_greatest(a: Any, b: Any) -> tuple[Any, Any]:
    return lax.max(a[0], b[0]), lax.max(a[1], b[1])


def _least_and_greatest(a: Any, b: Any) -> tuple[Any, Any]:
    return lax.min(a[0], b[0]), lax.max(a[1], b[1])


def _bits(x: Any) -> Any:
    """Returns the magnitudes as integers of the same order, which are compared several times faster.

    The sign is masked, since XLA drops the `abs` of a square, and a NaN may then keep its sign.
    """
    x = jnp.abs(x) if x.dtype.kind == "c" else x
    x = x if x.dtype.kind == "f" and x.dtype.itemsize >= 4 else x.astype(jnp.float32)
    integers = np.dtype(f"i{x.dtype.itemsize}")
    return lax.bitcast_convert_type(x, integers) & integers.type(np.iinfo(integers).max)


def _from_bits(bits: Any) -> Any:
    return lax.bitcast_convert_type(bits, np.dtype(f"f{bits.dtype.itemsize}"))


def _least(node: Any) -> Any:
    return jnp.finfo(node.dtype).tiny * jnp.finfo(node.dtype).dtype.type(_HEADROOM)
