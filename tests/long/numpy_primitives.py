"""JAX's primitives in NumPy, by name. They need no compiling, and share no bug with XLA.

Each takes arrays and the primitive's parameters, and may give any dtype: the interpreter rounds the result.
"""

import functools
import itertools
import operator

import numpy as np
import scipy.linalg
import scipy.special
from jax.lax import GatherScatterMode
from numpy_random import RANDOM_PRIMITIVES

_is_integer = lambda x: x.dtype.kind in "iub"
_ends = lambda start, sizes: tuple(slice(a, a + n) for a, n in zip(start, sizes, strict=True))


def _widened(x):
    """Sums in double precision hardly depend on their order."""
    return x if _is_integer(x) else x.astype(np.complex128 if x.dtype.kind == "c" else np.float64)


def _extreme(choose, zero_sign):
    def extreme(a, b):
        if _is_integer(a) or a.dtype.kind == "c":
            return choose(a, b)
        return np.where(a == b, np.where(np.signbit(a) == zero_sign, a, b), choose(a, b))

    return extreme


_maximum, _minimum = _extreme(np.maximum, False), _extreme(np.minimum, True)


def _remainder(a, b):
    return np.where(b == 0, a, np.fmod(a, b)) if _is_integer(a) else np.fmod(a, b)


def _divide(a, b):
    return np.where(b == 0, ~np.zeros_like(a), (a - np.fmod(a, b)) // b) if _is_integer(a) else a / b


def _shift(kind, shift):
    return lambda a, b: shift(a.view(f"{kind}{a.itemsize}"), b.view(f"{kind}{b.itemsize}"))


def _convert(x, new_dtype, **_):
    if np.dtype(new_dtype).kind != "c" and new_dtype != np.bool_:
        x = x.real
    if np.dtype(new_dtype).kind in "iu" and not _is_integer(x):
        return np.clip(np.nan_to_num(_widened(x)), np.iinfo(new_dtype).min, np.iinfo(new_dtype).max)
    return x


def _bitcast(x, new_dtype):
    bits = np.ascontiguousarray(x).reshape(-1).view(new_dtype)
    shrinks, grows = bits.itemsize < x.itemsize, bits.itemsize > x.itemsize
    return bits.reshape((*x.shape, x.itemsize // bits.itemsize) if shrinks else x.shape[: x.ndim - grows])


def _select(which, *cases):
    result = cases[0]
    for place, case in enumerate(cases[1:], 1):
        result = np.where(which >= place, case, result)
    return result


def _broadcast(x, shape, broadcast_dimensions, **_):
    sizes = dict(zip(broadcast_dimensions, x.shape, strict=True))
    x = x.transpose(np.argsort(broadcast_dimensions)) if x.ndim else x
    return np.broadcast_to(x.reshape([sizes.get(axis, 1) for axis in range(len(shape))]), shape)


def _pad(x, value, padding_config):
    for axis, (low, high, between) in enumerate(padding_config):
        if (low, high, between) != (0, 0, 0):
            x = np.moveaxis(x, axis, 0)
            places = low + np.arange(len(x)) * (between + 1)
            padded = np.full((low + high + len(x) + max(len(x) - 1, 0) * between, *x.shape[1:]), value, x.dtype)
            is_inside = (places >= 0) & (places < len(padded))
            padded[places[is_inside]] = x[is_inside]
            x = np.moveaxis(padded, 0, axis)
    return x


def _clamped(x, start, sizes):
    return _ends([min(max(int(a), 0), n - m) for a, n, m in zip(start, x.shape, sizes, strict=True)], sizes)


def _update_slice(x, update, *start):
    x = x.copy()
    x[_clamped(x, start, update.shape)] = update
    return x


def _windows(shape, indices, sizes, window_axes, dropped, index_map, batch, indices_batch):
    """For each element of the windows: its clamped place in an array of `shape`, and whether its window fits."""
    kept = [axis for axis in range(len(shape)) if axis not in (*dropped, *batch)]
    rank = indices.ndim - 1 + len(kept)
    other_axes = [axis for axis in range(rank) if axis not in window_axes]
    along = lambda size, axis: np.arange(size).reshape([size if x == axis else 1 for x in range(rank)])
    places, fits = (
        [np.zeros((1,) * rank, int) for _ in shape],
        np.expand_dims(np.ones(indices.shape[:-1], bool), window_axes),
    )
    for axis, window_axis in zip(kept, window_axes, strict=True):
        places[axis] = along(sizes[axis], window_axis)
    for axis, index_axis in zip(batch, indices_batch, strict=True):
        places[axis] = along(shape[axis], other_axes[index_axis])
    for column, axis in enumerate(index_map):
        start = np.expand_dims(indices[..., column].astype(np.int64), window_axes)
        clamped = np.clip(start, 0, shape[axis] - sizes[axis])
        places[axis], fits = places[axis] + clamped, fits & (start == clamped)
    flat = sum(place * int(np.prod(shape[axis + 1 :])) for axis, place in enumerate(places))
    return np.broadcast_arrays(flat, fits)


def _gather(x, indices, dimension_numbers, slice_sizes, mode, fill_value, **_):
    places, fits = _windows(x.shape, indices, slice_sizes, *dimension_numbers)
    found = x.reshape(-1)[places]
    return (
        np.where(fits, found, np.array(fill_value).astype(x.dtype)) if mode == GatherScatterMode.FILL_OR_DROP else found
    )


def _scatter(combine):
    def scatter(x, indices, updates, dimension_numbers, mode, update_jaxpr, **_):
        if combine is None and update_jaxpr is not None and update_jaxpr.eqns:
            return NotImplemented
        window_axes, dropped, _, batch, _ = dimension_numbers
        window = iter(updates.shape[axis] for axis in window_axes)
        sizes = [1 if axis in (*dropped, *batch) else next(window) for axis in range(x.ndim)]
        places, fits = _windows(x.shape, indices, sizes, *dimension_numbers)
        fits, result = fits | (mode == GatherScatterMode.CLIP), x.flatten()
        (combine.at if combine else operator.setitem)(result, places[fits], updates[fits])
        return result.reshape(x.shape)

    return scatter


def _dot(a, b, dimension_numbers, preferred_element_type, **_):
    (inner_a, inner_b), (batch_a, batch_b) = dimension_numbers
    if _is_integer(a) and _is_integer(b):
        a, b = (x.astype(preferred_element_type or x.dtype) for x in (a, b))
    else:
        a, b = (_widened(x * 1.0 if _is_integer(x) else x) for x in (a, b))
    free_a = [axis for axis in range(a.ndim) if axis not in (*inner_a, *batch_a)]
    free_b = [axis for axis in range(b.ndim) if axis not in (*inner_b, *batch_b)]
    sizes = lambda x, axes: [x.shape[axis] for axis in axes]
    grouped = lambda x, *groups: x.transpose([*itertools.chain(*groups)]).reshape(
        [int(np.prod(sizes(x, axes))) for axes in groups]
    )
    product = grouped(a, batch_a, free_a, inner_a) @ grouped(b, batch_b, inner_b, free_b)
    return product.reshape([*sizes(a, batch_a), *sizes(a, free_a), *sizes(b, free_b)])


def _taps(x, fill, window, strides, padding, base_dilation, window_dilation):
    """For each place in the window, the elements that it meets."""
    x = _pad(x, fill, [(*ends, gap - 1) for ends, gap in zip(padding, base_dilation, strict=True)])
    axes = list(zip(x.shape, window, strides, window_dilation, strict=True))
    counts = [max((n - (w - 1) * gap - 1) // stride + 1, 0) for n, w, stride, gap in axes]
    for tap in np.ndindex(*window):
        starts = [at * gap for at, gap in zip(tap, window_dilation, strict=True)]
        yield tap, x[tuple(slice(a, a + n * s, s) for a, n, s in zip(starts, counts, strides, strict=True))]


def _pool(combine, identity):
    def pool(x, window_dimensions, window_strides, padding, base_dilation, window_dilation):
        x = _widened(x)
        taps = _taps(x, identity(x), window_dimensions, window_strides, padding, base_dilation, window_dilation)
        return functools.reduce(combine, (met for _, met in taps))

    return pool


def _lowest(x):
    return False if x.dtype == bool else np.iinfo(x.dtype).min if _is_integer(x) else -np.inf


def _highest(x):
    return True if x.dtype == bool else np.iinfo(x.dtype).max if _is_integer(x) else np.inf


def _convolve(x, w, window_strides, padding, lhs_dilation, rhs_dilation, dimension_numbers, **params):
    x, w = (_widened(y).transpose(spec) for y, spec in zip((x, w), dimension_numbers, strict=False))
    if params["preferred_element_type"] is not None and _is_integer(x):
        x, w = (y.astype(params["preferred_element_type"]) for y in (x, w))
    if 0 in (*x.shape, *w.shape):
        return NotImplemented
    features, batches = params["feature_group_count"], params["batch_group_count"]
    x = (
        x.reshape(len(x), features, -1, *x.shape[2:]).swapaxes(0, 1)
        if batches == 1
        else x.reshape(batches, -1, *x.shape[1:])
    )
    w, whole = w.reshape(len(x), -1, *w.shape[1:]), (1, 1, 1)  # group, then batch or output, then input
    geometry = (*whole, *w.shape[3:]), (*whole, *window_strides), (*[(0, 0)] * 3, *padding)
    taps = _taps(x, 0, *geometry, (*whole, *lhs_dilation), (*whole, *rhs_dilation))
    total = sum(np.einsum("gbi...,goi->bgo...", met, w[..., *tap[3:]]) for tap, met in taps)
    total = total.reshape(len(total), w.shape[0] * w.shape[1], *total.shape[3:])
    return total.transpose(np.argsort(dimension_numbers.out_spec))


def _reduction(combine, identity):
    def reduce(x, axes, **_):
        x = _widened(x)
        result = combine.reduce(x, tuple(axes), x.dtype, initial=identity(x))
        if combine in (np.maximum, np.minimum) and x.dtype.kind == "f":  # +0 is above -0
            zero = -0.0 if combine is np.minimum else 0.0
            has_zero = ((x == 0) & (np.signbit(x) == np.signbit(zero))).any(tuple(axes))
            return np.where(result == 0, np.where(has_zero, zero, -zero), result)
        return result

    return reduce


def _running(combine):
    def running(x, axis, reverse):
        flip = (lambda y: np.flip(y, axis)) if reverse else np.asarray
        return flip(combine.accumulate(flip(_widened(x)), axis))

    return running


def _sort(*operands, dimension, num_keys, **_):
    keys = [part for x in operands[:num_keys] for part in ((x.real, x.imag) if x.dtype.kind == "c" else [_widened(x)])]
    order = np.lexsort(keys[::-1], dimension)
    return [np.take_along_axis(x, order, dimension) for x in operands]


def _rank(x):
    """An integer in the total order of floats, in which the signs of zeros and of NaNs count."""
    bits = x.view(f"i{x.itemsize}")
    return x if _is_integer(x) else np.where(bits < 0, bits ^ np.iinfo(bits.dtype).max, bits)


def _top_k(x, k, axis=-1, **_):
    order = np.argsort(~_rank(x), axis, kind="stable").take(np.arange(k), axis)
    return np.take_along_axis(x, order, axis), order


def _triangular_solve(a, b, left_side, lower, transpose_a, conjugate_a, unit_diagonal):
    a, b = _widened(a.conj() if conjugate_a else a), _widened(b)
    if transpose_a == left_side:
        a, lower = a.mT, not lower
    x = (b if left_side else b.mT).copy()
    for row in range(a.shape[-1])[:: 1 if lower else -1]:
        done = slice(row) if lower else slice(row + 1, None)
        x[..., row, :] -= (a[..., row, None, done] @ x[..., done, :])[..., 0, :]
        x[..., row, :] /= 1 if unit_diagonal else a[..., row, row, None]
    return x if left_side else x.mT


def _lu(a):
    if a.size == 0:
        return NotImplemented
    factors, pivots = np.empty_like(a), np.empty((*a.shape[:-2], min(a.shape[-2:])), int)
    rows = np.broadcast_to(np.arange(a.shape[-2]), a.shape[:-1]).copy()
    for at in np.ndindex(a.shape[:-2]):
        factors[at], pivots[at], _ = scipy.linalg.get_lapack_funcs("getrf", [a])(a[at])
        for row, pivot in enumerate(pivots[at]):
            rows[at][[row, pivot]] = rows[at][[pivot, row]]
    return factors, pivots, rows


def _cholesky(a):
    try:
        return np.linalg.cholesky(_widened(a)) if np.isfinite(a).all() else NotImplemented
    except np.linalg.LinAlgError:
        return NotImplemented


_ELEMENTWISE = {
    **{name: getattr(np, name) for name in ["abs", "ceil", "conj", "floor", "imag", "real", "square"]},
    **{
        name: getattr(operator, name)
        for name in ["add", "eq", "ge", "gt", "le", "lt", "mul", "ne", "neg", "sub", "xor"]
    },
    **{"add_any": operator.add, "and": operator.and_, "or": operator.or_, "not": operator.invert},
    **{"max": _maximum, "min": _minimum, "div": _divide, "rem": _remainder, "is_finite": np.isfinite},
    **dict.fromkeys(("copy", "stop_gradient", "name"), np.asarray),
    "clamp": lambda low, x, high: _minimum(_maximum(x, low), high),
    "complex": lambda real, imaginary: (
        np.stack(np.broadcast_arrays(real, imaginary), -1).astype(float).view(complex)[..., 0]
    ),
    "sign": lambda x: np.where(x == 0, x, np.sign(x)),
    "select_n": _select,
    "reshard": np.asarray,
    **dict.fromkeys(["fma", "fmuladd"], lambda x, y, z: _widened(x) * y + z),
    "polynomial": lambda x, *coefficients: sum(c * _widened(x) ** power for power, c in enumerate(coefficients)),
    "lt_to": lambda a, b: _rank(a) < _rank(b),
    "le_to": lambda a, b: _rank(a) <= _rank(b),
    "shift_left": _shift("u", np.left_shift),
    "shift_right_logical": _shift("u", np.right_shift),
    "shift_right_arithmetic": _shift("i", np.right_shift),
}
_SMOOTH = {
    **{name: getattr(np, name) for name in ["cos", "exp", "expm1", "log", "log1p", "sin", "sqrt", "tanh"]},
    **{"logistic": scipy.special.expit, "erf": scipy.special.erf, "erf_inv": scipy.special.erfinv},
    **{"rsqrt": lambda x: 1 / np.sqrt(x), "one_minus_square": lambda x: 1 - x * x},
}
PRIMITIVES = {
    **{name: lambda *xs, function=function, **_: function(*xs) for name, function in _ELEMENTWISE.items()},
    **{name: lambda x, function=function, **_: function(_widened(x)) for name, function in _SMOOTH.items()},
    **RANDOM_PRIMITIVES,
    "round": lambda x, rounding_method: np.rint(x) if rounding_method else np.trunc(_widened(x) + np.copysign(0.5, x)),
    "integer_pow": lambda x, y: _widened(x) ** y,
    "convert_element_type": _convert,
    "bitcast_convert_type": _bitcast,
    "optimization_barrier": lambda *xs: xs,
    "io_callback": lambda *xs, callback, **_: callback(*xs),
    "rng_uniform": lambda low, high, shape: np.random.default_rng().uniform(low, high, shape),
    "iota": lambda shape, dimension, **_: _broadcast(np.arange(shape[dimension]), shape, (dimension,)),
    "broadcast_in_dim": _broadcast,
    "reshape": lambda x, new_sizes, dimensions, **_: (x.transpose(dimensions) if dimensions else x).reshape(new_sizes),
    "squeeze": lambda x, dimensions: x.squeeze(tuple(dimensions)),
    "transpose": lambda x, permutation: x.transpose(permutation),
    "rev": lambda x, dimensions: np.flip(x, tuple(dimensions)),
    "tile": lambda x, reps: np.tile(x, reps),
    "pad": _pad,
    "slice": lambda x, start_indices, limit_indices, strides: x[
        tuple(map(slice, start_indices, limit_indices, strides or itertools.repeat(1)))
    ],
    "dynamic_slice": lambda x, *start, slice_sizes: x[_clamped(x, start, slice_sizes)],
    "dynamic_update_slice": _update_slice,
    "concatenate": lambda *xs, dimension: np.concatenate(xs, dimension),
    "split": lambda x, sizes, axis: np.split(x, np.cumsum(sizes)[:-1], axis),
    "stack": lambda *xs, axis: np.stack(xs, axis),
    "unstack": lambda x, axis: list(np.moveaxis(x, axis, 0)),
    "gather": _gather,
    "scatter": _scatter(None),
    **{
        f"scatter-{name}": _scatter(x)
        for name, x in {
            "add": np.add,
            "sub": np.subtract,
            "mul": np.multiply,
            "min": np.minimum,
            "max": np.maximum,
        }.items()
    },
    "dot_general": _dot,
    "conv_general_dilated": _convolve,
    "reduce_window_sum": _pool(np.add, lambda x: 0),
    "reduce_window_max": _pool(_maximum, _lowest),
    "reduce_window_min": _pool(_minimum, _highest),
    "reduce_sum": _reduction(np.add, lambda x: 0),
    "reduce_prod": _reduction(np.multiply, lambda x: 1),
    "reduce_max": _reduction(np.maximum, _lowest),
    "reduce_min": _reduction(np.minimum, _highest),
    "reduce_or": _reduction(np.bitwise_or, lambda x: 0),
    "reduce_and": _reduction(np.bitwise_and, lambda x: ~np.zeros((), x.dtype)),
    "argmax": lambda x, axes, **_: _widened(x).argmax(axes[0]),
    "argmin": lambda x, axes, **_: _widened(x).argmin(axes[0]),
    **{
        f"cum{name}": _running(x)
        for name, x in {"sum": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum}.items()
    },
    "sort": _sort,
    "top_k": _top_k,
    "triangular_solve": _triangular_solve,
    "lu": _lu,
    "cholesky": _cholesky,
}
