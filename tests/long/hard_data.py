"""Kinds of data on which a rewrite may lose accuracy. Each makes one float argument, given what all of them share."""

import functools

import numpy as np


class Shared:
    """What the arguments of one call have in common."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.gap = 10.0 ** -self.rng.uniform(2, 6)  # between what is nearly equal, as a share
        self.is_signed = self.rng.random() < 0.6
        self.common = functools.cache(self.noise)  # one array for each shape

    def noise(self, shape):
        return self.rng.standard_normal(shape)

    def chance(self, probability):
        return self.rng.random() < probability


def ordinary(shared, shape):
    return shared.noise(shape) if shared.is_signed else shared.rng.random(shape)


def near_a_fit(shared, shape):
    """Arguments of one shape, or of its reverse, are nearly equal. So are targets and what is fitted to them."""
    common = shared.common(shape) if shape >= shape[::-1] else shared.common(shape[::-1]).T
    return common + shared.gap * shared.noise(shape)


def offset(shared, shape):
    x = ordinary(shared, shape)
    if shared.chance(0.5) or x.size == 1:
        return x + 1 / shared.gap
    return x - x.mean(np.argmax(shape)) if shared.chance(0.3) and x.ndim == 1 else x


def scales(shared, shape):
    return ordinary(shared, shape) * shared.rng.choice([1e-20, 1e-20, 1e-12, 1, 1, 1e12, 1e18, 1e20])


def graded(shared, shape):
    """The entries grow or shrink along one axis."""
    x, reach = ordinary(shared, shape), shared.rng.choice([-20, -8, -3, 0, 0, 3, 8, 20])
    if not shape:
        return x
    axis = shared.rng.integers(len(shape))
    return x * np.logspace(-reach, reach, shape[axis]).reshape(-1, *[1] * (len(shape) - 1 - axis))


def equal_terms(shared, shape):
    return np.broadcast_to(shared.rng.random([1 if shared.chance(0.7) else n for n in shape]) + 0.1, shape)


def ties(shared, shape):
    return shared.rng.integers(-4, 5, shape) / 2


def nearly_singular(shared, shape):
    """Each length has one direction. An argument is dominated by those of its axes, or lacks one of them."""
    x, directions = shared.noise(shape), [shared.common((n,)) for n in shape]
    if shared.chance(0.6) or max(shape, default=1) == 1:
        return functools.reduce(np.multiply.outer, directions, np.ones(())) + shared.gap * x
    axis = shape.index(max(shape))
    unit = directions[axis] / np.linalg.norm(directions[axis])
    return x - np.moveaxis(np.multiply.outer(unit, np.tensordot(unit, x, (0, axis))), 0, axis)


KINDS = (ordinary, near_a_fit, offset, scales, graded, equal_terms, ties, nearly_singular)


def like(x, kind, shared):
    """An argument with the type of `x`. Among `equal_terms`, most integers are equal too, which crowds one class."""
    if not x.size or x.dtype.kind in "biu":
        is_crowded = x.size and kind is equal_terms
        return np.where(shared.rng.random(x.shape) < 0.9, x.flat[0], x) if is_crowded else x
    values = kind(shared, x.shape)
    return np.asarray(values * (0.6 + 0.8j) if x.dtype.kind == "c" else values).astype(x.dtype)
