"""Solves with many right-hand sides."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.linalg import solve_triangular

from jaxshape import compat
from jaxshape.analysis.sizes import is_static, known_at_most
from jaxshape.analysis.solves import Solve, solve_factored, substitute_transposed
from jaxshape.analysis.structure import product_places, varying_axes
from jaxshape.backends.crossovers import crossovers_for
from jaxshape.rewrite.values import Operation, Value, checked
from jaxshape.rules.linalg.arrays import scaled_side
from jaxshape.rules.linalg.costs import product_cost, solve_cost
from jaxshape.rules.linalg.solve_rule import solve_rule

_WIDE = 32  # right-hand sides
_WIDE_WORK = 2**17  # multiplications


@solve_rule(
    family="linalg",
    fires=(lambda a, u, v: jnp.linalg.solve(a + 9 * jnp.eye(24), jnp.outer(u, v)), "f32[24, 24]", "f32[24]", "f32[64]"),
    skips=(lambda a, u, v: jnp.linalg.solve(a, u @ v), "f32[24, 24]", "f32[24, 64]", "f32[64, 8]"),
)
def solve_for_thin_factor(solve: Solve, operation: Value | Operation) -> Any:
    """solve(A, U V) = solve(A, U) V, where U is narrower than the product. Gradients hold such outer products."""
    product, wrappers, axes = solve.rhs, [], (solve.axis, *solve.batch_axes)
    while (side := _wrapped_operand(product)) is not None:
        wrappers.append((product, side))
        axes = tuple(product.permutation[axis] for axis in axes) if product.primitive is lax.transpose_p else axes
        product = product.inputs[side]
    for side, thin in _thin_solves(solve, product, axes):
        model, columns = operation.context.model, [thin.rhs.shape[axis] for axis in thin.free_axes]
        before, after = solve_cost(model, solve, [solve.width]), solve_cost(model, thin, columns)
        if product.uses > 1 or any(x.uses > 1 for x, _ in wrappers):
            after += model.total([product.node], [product.node])
        if known_at_most(thin.width, solve.width) and model.is_clear_gain(before, after):
            result = thin.emit()
            for step, at in ((product, side), *reversed(wrappers)):
                operands = [result if place == at else x for place, x in enumerate(step.inputs)]
                result = compat.bind(step.primitive, operands, step.params)
                result = jnp.broadcast_to(result, step.shape)
            return checked(result, of_sums=True)


def _wrapped_operand(x: Value) -> int | None:
    return 0 if x.primitive is lax.transpose_p else scaled_side(x)


def _thin_solves(solve: Solve, product: Value, axes: tuple[int, ...]) -> Any:
    """The solve on each operand of a product that alone holds the solved axis."""
    if product.primitive not in (lax.dot_general_p, lax.mul_p) or any(x.dtype != product.dtype for x in product.inputs):
        return
    for side, (own, other) in enumerate((product.inputs, product.inputs[::-1])):
        if product.primitive is lax.dot_general_p:
            sources = {place: axis for axis, place in product_places(product.node, side).items()}
            if set(axes) <= sources.keys() and sources[axes[0]] not in product.dimension_numbers[1][side]:
                yield side, solve.on(own, sources[axes[0]], [sources[axis] for axis in axes[1:]])
        elif own.ndim and axes[0] not in varying_axes(other):
            shape = [size if x in axes or x in varying_axes(own) else 1 for x, size in enumerate(product.shape)]
            own = lax.slice(own, [0] * own.ndim, [1 if x == 1 else y for x, y in zip(shape, own.shape, strict=True)])
            yield side, solve.on(jnp.broadcast_to(own, shape), axes[0], axes[1:])


@solve_rule(
    family="linalg",
    numerics="fast",
    fires=(lambda a, b: jnp.linalg.solve(a + 9 * jnp.eye(8), b), "f32[8, 8]", "f32[8, 512]"),
    skips=(jnp.linalg.solve, "f32[8, 8]", "f32[8, 8]"),
)
def invert_for_wide_solve(solve: Solve, operation: Value | Operation) -> Any:
    """solve(A, B) = inv(A) B, which is faster for a wide B, but leaves a larger residual."""
    if not known_at_most(8 * solve.order, solve.width):
        return None
    model = operation.context.model
    by_inverse = solve_cost(model, solve, [solve.order]) + product_cost(model, solve, [solve.width])
    if model.is_clear_gain(solve_cost(model, solve, [solve.width]), by_inverse):
        rank, order = len(solve.batch_axes), solve.order
        eye = jnp.broadcast_to(jnp.eye(order, dtype=solve.rhs.dtype), (*solve.batch_shape, order, order))
        return solve.by(lambda b: jnp.matmul(solve.on(eye, rank, range(rank)).emit(), b, precision="highest"))


@solve_rule(
    family="linalg",
    platforms=["cpu"],
    fires=(lambda a, b: solve_triangular(a / 16 + jnp.eye(32), b), "f32[32, 32]", "f32[32, 256]"),
    skips=(solve_triangular, "f32[32, 32]", "f32[32, 4]"),
)
def substitute_from_right(solve: Solve, operation: Value | Operation) -> Any:
    """LAPACK reads arrays by columns. The transposed system needs no copy of a wide right-hand side, and runs in
    a faster kernel."""
    if not is_static(solve.rhs.shape) or solve.rhs.dtype not in (np.float32, np.float64):
        return None
    if solve.width < max(_WIDE, solve.order // 4) or solve.width * solve.order**2 < _WIDE_WORK:
        return None
    if solve.order < (limits := crossovers_for("cpu"))["wide_solve_min_order"]:
        return None
    if len(solve.factors) == 3:
        _, lu, rows = solve.factors
        solver = lambda b: solve_factored(lu, rows, b, solve.is_transposed, substitute=substitute_transposed)
    elif (triangle := solve.triangle) and operation.params["left_side"]:
        solver = lambda b: substitute_transposed(solve.matrix, b, triangle, solve.is_transposed)
    else:
        return None
    is_kept = limits["slow_transposed_products"]  # or XLA merges the last transposition into a product
    return solve.by(lambda b: lax.optimization_barrier(solver(b)) if is_kept else solver(b))
