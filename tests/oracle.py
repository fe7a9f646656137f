"""Compares a random program under jaxshape with op-by-op JAX."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import jaxpr_as_fun

import jaxshape


def assert_agree(got, want, inputs=()):
    """Rounding errors are as large as the narrowest type on the way allows, in values of the largest size."""
    got, want = jax.tree.leaves(got), jax.tree.leaves(want)
    assert [jax.typeof(x) for x in got] == [jax.typeof(x) for x in want]
    inexact = [x.dtype for x in (*want, *inputs) if jnp.issubdtype(x.dtype, jnp.inexact)]
    tolerance = max((float(jnp.finfo(dtype).eps) ** 0.5 for dtype in inexact), default=0)
    for a, b in zip(got, want, strict=True):
        if not jnp.issubdtype(b.dtype, jnp.inexact):
            np.testing.assert_array_equal(a, b)
            continue
        a, b = (np.asarray(x).astype(np.complex128 if b.dtype.kind == "c" else np.float64) for x in (a, b))
        scale = np.abs(b[np.isfinite(b)]).max(initial=1)
        np.testing.assert_allclose(a, b, rtol=0, atol=tolerance * scale)


def check_results(program, **options):
    """Returns the names of the rules that fired."""
    arguments, want = program.sample()
    optimized = jaxshape.optimize(program, strict=True, numerics=program.numerics, **options)
    assert_agree(optimized(*arguments), want, arguments)
    report = jaxshape.explain(optimized, *arguments)
    if report.rewrites and all(rewrite.is_tidying for rewrite in report.rewrites):  # then the original has run
        assert_agree(jax.jit(jaxpr_as_fun(report.after))(*arguments), want, arguments)
    return [rewrite.rule for rewrite in report.rewrites]


def loss_of(program, arguments):
    """A scalar function of the floating-point arguments, and their values."""
    places = [at for at, x in enumerate(arguments) if jnp.issubdtype(x.dtype, jnp.inexact)]

    def loss(chosen):
        given = dict(zip(places, chosen, strict=True))
        results = program(*(given.get(at, x) for at, x in enumerate(arguments)))
        floats = [jnp.real(x).astype(jnp.float32) for x in results if jnp.issubdtype(x.dtype, jnp.inexact)]
        return sum((jnp.sum(x * (np.arange(x.size).reshape(x.shape) % 3 - 0.5)) for x in floats), jnp.float32(0))

    return loss, [arguments[at] for at in places]


def check_gradients(program, inside):
    """`inside`: whether `grad` is applied inside `optimize`. Programs with no finite gradient prove nothing."""
    arguments, results = program.sample()
    if not all(np.isfinite(np.asarray(x, np.complex64)).all() for x in (*arguments, *results)):
        return False
    loss, floats = loss_of(program, arguments)
    try:
        want = jax.grad(loss)(floats)
    except (NotImplementedError, ValueError):  # JAX has no reverse mode for it, as for a `while`
        return False
    if not all(np.isfinite(np.asarray(x, np.complex64)).all() for x in want):
        return False
    optimize = jaxshape.optimize(strict=True, numerics=program.numerics)
    gradient = optimize(jax.grad(loss)) if inside else jax.jit(jax.grad(optimize(loss)))
    assert_agree(gradient(floats), want, (*arguments, *results))
    return True


def shrunk(program, check):
    """A smallest program within `program` on which `check` still fails."""
    for smaller in program.smaller():
        try:
            check(smaller)
        except Exception:
            return shrunk(smaller, check)
    return program
