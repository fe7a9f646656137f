"""The tests that decide at run time whether the fast form of a region was accurate.

They follow from its operations, so a rule needs to write none. Each is a boolean scalar that is False on a NaN.
Overflow is tested on all entries. The others compare largest magnitudes, and read those of factors from a sample.
"""

import itertools
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from jaxshape.analysis.cached import analysis
from jaxshape.analysis.sizes import is_static
from jaxshape.analysis.solves import SOLVES, read_solve
from jaxshape.analysis.structure import is_numeric
from jaxshape.ir.checked import provided_p
from jaxshape.ir.export import bind
from jaxshape.ir.graph import Check, Node, input_p
from jaxshape.ir.indexing import indexing
from jaxshape.ir.linalg import solve_p
from jaxshape.ir.properties import VIEWS, named
from jaxshape.rewrite.editor import Editor

MAX_LOSS = 5  # by which a term may exceed the largest entry of its sum. The error grows by about as much
_MAX_LOSS_OF_FEW = 16  # for a sum of up to 3 entries, which are often small by chance
_MAX_AMPLIFICATION = 8  # of the rounding errors in a right-hand side, by a solve
_HEADROOM = 2.0**30  # above the smallest normal number, so that what is flushed to zero is below the last bit
_SMALL = 4096  # elements, up to which an array is read whole
_SAMPLE = 256  # elements of a larger one
_ROWS = 4  # of each factor, from which the size of the terms of a matrix product is estimated

_SUMS = named("add sub")
_CONTRACTIONS = named("dot_general conv_general_dilated")
_WEIGHTINGS = _CONTRACTIONS | named("mul")
_PRODUCTS = _WEIGHTINGS | named("square integer_pow")
_SOLVES = {*SOLVES, lax.linalg.tridiagonal_solve_p}
_SCALINGS = _PRODUCTS | _SOLVES | named("div")
_ROUNDING = _SCALINGS | _SUMS | named("reduce_sum cumsum reduce_window_sum scatter-add")
_MAKE_DIFFERENCES = _SUMS | named("sign round floor ceil")
_KEEP_DIFFERENCES = VIEWS | named("neg conj convert_element_type mul div select_n concatenate pad")
_KEEP_SIZE = (VIEWS - {lax.slice_p}) | named("neg conj convert_element_type")


def tests_of(region: Sequence[Node], checks: Collection[Check], editor: Editor, made: dict[Any, Any]) -> Iterator[Any]:
    """Yields the tests for a region of the editor's old nodes, whose last is its result. Call it inside `tracing`.

    `made` keeps the tests of single operations, which overlapping regions share.
    """
    yield from (editor.value(node.inputs[1]) for node in region if node.primitive is provided_p)
    if editor.context.options.allows("fast"):
        return
    tests = _Tests([node for node in region if _is_inexact(node)], region[-1], editor, made)
    if any(check.of_range for check in checks):
        yield from tests.of_range()
    if any(check.of_sums for check in checks):
        yield from tests.of_sums()
    if any(check.of_updates for check in checks):
        yield from tests.of_updates()


class _Tests:
    def __init__(self, region: Sequence[Node], result: Node, editor: Editor, made: dict[Any, Any]) -> None:
        self._region, self._result, self._editor, self._value = region, result, editor, editor.value
        self._made = made
        self._is_partitioned = editor.context.is_partitioned  # if so, a test of a sharded value costs a transfer
        self._count = lambda node: editor.context.model.count(node.shape)
        self._rounded: dict[Node, set[Node]] = {}  # for each value, the last operations of the region that rounded it
        self._summed: set[Node] = set()  # the values that hold the errors of a new long sum, and no solve's after it
        for node in region:
            behind = set().union(*(self._rounded.get(x, ()) for x in node.inputs))
            self._rounded[node] = {node} if node.primitive in _ROUNDING else behind
            is_sum = node.primitive in _CONTRACTIONS | {lax.reduce_sum_p} and depends_on_floats(node)
            if (is_sum or not self._summed.isdisjoint(node.inputs)) and not any(map(_is_inverse, node.inputs)):
                self._summed.update([] if node.primitive in _SOLVES else [node])

    def of_range(self) -> Iterator[Any]:
        """Yields the tests that no new intermediate value overflows, or underflows and is then scaled up."""
        scalings = [node for node in self._region if node.primitive in _SCALINGS]
        scaled = dict.fromkeys(_behind_views(x) for node in scalings for x in _operands(node) if self._rounded.get(x))
        if not scaled:
            return
        is_result_smaller = _is_inexact(self._result) and self._count(self._result) <= sum(map(self._count, scaled))
        for node in [self._result] if is_result_smaller and not self._is_partitioned else scaled:
            yield jnp.isfinite(jnp.sum(self._value(node)))  # a sum is quicker than a maximum, which may drop a NaN

        feeding = set(scaled)
        for node in reversed(self._region):
            if node in feeding:
                feeding.update(_operands(node))
            if node in feeding and node.primitive in _SCALINGS:
                yield self._once(_Tests._is_normal, node)
        for node in scalings:
            yield from self._survives_weights(node)
            yield from self._survives_differences(node)
            yield from self._survives_solve(node)

    def _once(self, test: Callable[..., Any], *nodes: Node) -> Any:
        if (test, nodes) not in self._made:
            self._made[test, nodes] = test(self, *nodes)
        return self._made[test, nodes]

    def _is_normal(self, product: Node) -> Any:
        """Tests that a product is far above the smallest normal number, or is zero because a factor is."""
        if product.primitive not in _PRODUCTS:
            linear = _operands(product)[0 if product.primitive is lax.div_p else -1]
            return (self._size(product) >= _least(product)) | (self._size(linear) == 0)
        left, right = self._size(product.inputs[0]), self._size(product.inputs[-1])
        return (left * right >= _least(product)) | (jnp.minimum(left, right) == 0)

    def _survives_weights(self, product: Node) -> Iterator[Any]:
        """Tests that entries which underflowed to zero stay negligible when the largest weight multiplies them."""
        for place, scaled in enumerate(product.inputs if product.primitive in _WEIGHTINGS else ()):
            weights = _behind_views(product.inputs[1 - place])
            is_read = product.primitive is not lax.mul_p or self._count(weights) <= self._count(_behind_views(scaled))
            if self._rounded.get(scaled) and self._count(weights) > 1 and is_read:
                yield self._once(_Tests._outweighs_underflow, product, weights, scaled)

    def _outweighs_underflow(self, product: Node, weights: Node, scaled: Node) -> Any:
        if self._is_partitioned and product.primitive in _CONTRACTIONS:  # a stricter test, which reads no weights
            smallest = jnp.abs(self._value(scaled)).min(initial=jnp.inf)
            return (smallest >= jnp.finfo(scaled.dtype).tiny) | (self._size(scaled) == 0)
        return (_least(product) * self._size(weights) <= self._size(product)) | (self._size(scaled) == 0)

    def _survives_differences(self, product: Node) -> Iterator[Any]:
        """Tests that a product with differences, or with an inverse, does not cancel a sum that is now rounded first.

        Other weights need no test: their own last bits change the result as much as that rounding does.
        """
        for place, summed in enumerate(product.inputs if product.primitive in _CONTRACTIONS else ()):
            weights = product.inputs[1 - place]
            takes_differences = self._rounded.get(summed) and _may_be_differences(weights)
            if takes_differences or (summed in self._summed and _is_inverse(weights)):
                yield self._once(_Tests._keeps_its_terms, product)
        sums = [x for x in self._editor.graph.users[product] if x.primitive is lax.reduce_sum_p and x in self._rounded]
        for weights, summed in itertools.permutations(product.inputs if product.primitive is lax.mul_p else (), 2):
            if self._rounded.get(summed) and self._count(_behind_views(weights)) > 1 and _may_be_differences(weights):
                yield from (self._reaches(total, self._bound(product)) for total in sums)

    def _keeps_its_terms(self, product: Node) -> Any:
        return self._reaches(product, self._size_of_terms(product))

    def _survives_solve(self, solution: Node) -> Iterator[Any]:
        """Tests that a solve does not amplify the errors of a sum that now comes before it, as in least squares.

        One more right-hand side stands for those errors. It is as large as the others, with irregular signs.
        """
        if solution.primitive not in _SOLVES or _operands(solution)[-1] not in self._summed:
            return
        value = self._value(solution)
        *factors, rhs = value.inputs
        if solution.primitive in SOLVES:
            solve = read_solve(value)
            errors = solve.on(_noise_like(rhs, solve.axis, solve.free_axes), solve.axes).emit()
        else:
            errors = bind(solution, [*factors, _noise_like(rhs, rhs.ndim - 2, [rhs.ndim - 1])])
        yield _largest(errors) / _MAX_AMPLIFICATION <= _largest(value)

    def of_sums(self) -> Iterator[Any]:
        """Yields the tests that no sum which now comes later has terms much larger than its result."""
        for product in (node for node in self._region if node.primitive is lax.dot_general_p):
            if any(x in self._rounded and x.primitive in _SOLVES for x in map(_behind_views, product.inputs)):
                yield self._once(_Tests._keeps_its_terms, product)
        yield from (self._once(_Tests._keeps_its_updates, x) for x in self._region if x.primitive is lax.scatter_add_p)
        users = self._editor.graph.users
        sums = {node for node in self._region if node.primitive in _SUMS}
        inner = {node for node in sums if len(users[node]) == 1 and users[node][0] in sums and node is not self._result}
        for total in (node for node in self._region if node in sums and node not in inner):
            terms = list(total.inputs)
            for term in terms:
                terms += term.inputs if term in inner else ()
            terms = sorted((x for x in terms if x not in inner), key=self._reads_to_bound)
            sizes = [self._bound(x) for x in terms[:-1]]  # the last cannot be large alone
            products = [x for x in map(_behind_views, terms) if x.primitive is lax.dot_general_p and x in self._rounded]
            sizes += map(self._size_of_terms, products)
            largest = jnp.stack([size.astype(sizes[0].dtype) for size in sizes]).sum()
            yield jnp.isfinite(largest) & self._reaches(total, largest)

    def of_updates(self) -> Iterator[Any]:
        """Yields the tests that no product or reduction cancels, as it may if it has taken in the sums of a scatter."""
        for node in self._region:
            if node.primitive in (lax.dot_general_p, lax.reduce_sum_p):
                yield self._once(_Tests._keeps_its_terms, node)
            elif node.producer.primitive is lax.cond_p:  # `sums_by_place`, which chooses between two scatters
                yield self._once(_Tests._keeps_its_updates, node)

    def _keeps_its_updates(self, scatter: Node) -> Any:
        return self._reaches(scatter, self._bound(scatter.producer.inputs[-1]))

    def _size(self, node: Node) -> Any:
        """Returns the largest magnitude in a sample of the entries."""
        x = self._value(_behind_views(node))
        if self._may_sample(x):
            rows = max(round((_SAMPLE / 32) ** (1 / max(x.ndim - 1, 1))), 2)
            x = _strided(x, dict.fromkeys(range(x.ndim - 1), rows))
            x = _strided(x, {x.ndim - 1: _SMALL if x.ndim == 1 else _SAMPLE // math.prod(x.shape[:-1]) + 1})
        return _largest(x)

    def _may_sample(self, x: Any) -> bool:
        """Whether it is large and on one device. A strided slice of a sharded axis would move data."""
        return is_static(x.shape) and x.size > _SMALL and not self._is_partitioned

    def _reaches(self, node: Node, size: Any) -> Any:
        """Whether some entry is within the allowed loss of `size`. All are read only if none in the sample is."""
        x, level = self._value(node), size / (MAX_LOSS if self._count(node) > 3 else _MAX_LOSS_OF_FEW)
        in_sample = self._size(node) >= level
        if not self._may_sample(x):
            return in_sample
        return lax.cond(in_sample, lambda *_: in_sample, lambda x, level: _largest(x) >= level, x, level)

    def _factors(self, node: Node) -> list[Node]:
        """Returns the factors of an outer product, or else the node. Their largest magnitudes multiply to its own."""
        node = _behind_views(node)
        if node.primitive is lax.mul_p:
            factors = [x for operand in node.inputs for x in self._factors(operand)]
            if math.prod(map(self._count, factors)) <= self._count(node):
                return factors
        return [node]

    def _reads_to_bound(self, node: Node) -> float:
        return sum(map(self._count, self._factors(node)))

    def _bound(self, node: Node) -> Any:
        return math.prod(_largest(self._value(x)) for x in self._factors(node))

    def _size_of_terms(self, product: Node) -> Any:
        """Returns the 2-norm of the terms that a product sums. Its rounding error is in proportion to that."""
        squares = []
        for side, x in enumerate(map(self._value, product.inputs)):
            free = indexing(product).free(side) if product.primitive is lax.dot_general_p else []
            if self._may_sample(x):
                x = _strided(x, dict.fromkeys(free, _ROWS))
            square = jnp.square(jnp.abs(x)).astype(product.dtype)
            squares.append(square.mean(free, keepdims=True) if self._is_partitioned else square)
        return jnp.sqrt(_largest(bind(product, squares)))


def _operands(node: Node) -> Sequence[Node]:
    """Returns the operands, without the LU factors that a solve reads."""
    return node.inputs[-1:] if node.primitive is solve_p else node.inputs


def _is_inverse(node: Node) -> bool:
    return _is_inexact(node) and (core := _behind_views(node)).primitive in SOLVES and read_solve(core).is_inverse


def _noise_like(x: Any, axis: int, others: Sequence[int]) -> Any:
    """Returns the largest magnitudes over the other axes, times pseudorandom weights in [-1, 1] along `axis`."""
    sizes = jnp.abs(x).max(tuple(others), keepdims=True, initial=0)
    places = lax.broadcasted_iota(jnp.uint32, sizes.shape, axis) + 1
    hashed = lax.bitcast_convert_type(places * places * jnp.uint32(0x9E3779B1), jnp.int32)
    return (sizes * (hashed.astype(sizes.dtype) / 2.0**31)).astype(x.dtype)


def _strided(x: Any, counts: dict[int, int]) -> Any:
    """Samples about `counts[axis]` evenly spaced places of each axis. Odd strides avoid lining up with blocks."""
    strides = [(size // counts[axis]) | 1 if axis in counts else 1 for axis, size in enumerate(x.shape)]
    return lax.slice(x, (0,) * x.ndim, x.shape, strides)


def _largest(x: Any) -> Any:
    """Returns the largest magnitude. Those of a small array are compared as integers, which is several times faster."""
    sizes = jnp.abs(x if jnp.issubdtype(x.dtype, jnp.inexact) else x.astype(jnp.float32))
    if sizes.dtype != jnp.float32 or not is_static(x.shape) or not 1 < x.size < _SMALL:
        return lax.reduce_max(sizes, range(x.ndim))
    bits = lax.bitcast_convert_type(sizes, jnp.int32)
    return lax.bitcast_convert_type(lax.reduce_max(bits, range(x.ndim)), jnp.float32)


def _least(node: Node) -> Any:
    return jnp.finfo(node.dtype).tiny * jnp.finfo(node.dtype).dtype.type(_HEADROOM)


def _behind_views(node: Node) -> Node:
    while node.primitive in _KEEP_SIZE and _is_inexact(node.inputs[0]):
        node = node.inputs[0]
    return node


def _is_inexact(node: Node) -> bool:
    return not node.has_results and is_numeric(node) and bool(jnp.issubdtype(node.dtype, jnp.inexact))


def _may_be_differences(weights: Node) -> bool:
    """Whether weights may cancel exactly, however the last bits of the arguments change."""
    return not depends_on_floats(weights) or _holds_differences(weights)


@analysis
def _holds_differences(node: Node) -> bool:
    if node.primitive in _KEEP_DIFFERENCES:
        return any(_holds_differences(x) for x in node.inputs if _is_inexact(x) and x.ndim)
    return node.primitive in _MAKE_DIFFERENCES


@analysis
def depends_on_floats(node: Node) -> bool:
    """Whether it is made from floating-point arguments, other than by comparing them."""
    if not node.has_results and not _is_inexact(node):
        return False
    return node.primitive is input_p or any(map(depends_on_floats, node.inputs))
