"""The threefry generator in NumPy, since XLA takes long to compile it for each shape. Keys are opaque elements."""

import math

import numpy as np

_KEY = np.dtype("V8")


def threefry(key0, key1, x0, x1):
    keys = [key0, key1, key0 ^ key1 ^ np.uint32(0x1BD11BDA)]
    x0, x1 = x0 + key0, x1 + key1
    for group in range(1, 6):
        for turn in (13, 15, 26, 6) if group % 2 else (17, 29, 16, 24):
            x0 = x0 + x1
            x1 = x0 ^ (x1 << turn | x1 >> 32 - turn)
        x0, x1 = x0 + keys[group % 3], x1 + keys[(group + 1) % 3] + np.uint32(group)
    return x0, x1


def words_of(keys):
    return keys.copy()[..., None].view(np.uint32)


def keys_of(words):
    return np.ascontiguousarray(words).view(f"V{4 * words.shape[-1]}")[..., 0]


def _hashed(keys, counts):
    return threefry(*np.moveaxis(words_of(keys), -1, 0), np.uint32(0), counts.astype(np.uint32))


def _counted(keys, shape):
    return _hashed(keys.reshape(keys.shape + (1,) * len(shape)), np.arange(math.prod(shape)).reshape(shape))


def _bits(keys, bit_width, shape, num_streams=None, **_):
    """Since 0.12 it has a result for each stream."""
    high, low = _counted(keys, shape)
    bits = high.astype(np.uint64) << 32 | low if bit_width == 64 else high ^ low
    return {None: bits, 1: [bits]}.get(num_streams, NotImplemented)


def _seed(seeds, impl, **_):
    high = seeds >> 32 if seeds.itemsize == 8 else np.zeros_like(seeds)
    return keys_of(np.stack([high, seeds], -1).astype(np.uint32)) if impl.name == "threefry2x32" else NotImplemented


def _if_threefry(function):
    return lambda keys, *xs, **params: function(keys, *xs, **params) if keys.dtype == _KEY else NotImplemented


RANDOM_PRIMITIVES = {
    "threefry2x32": threefry,
    "random_seed": _seed,
    "random_wrap": lambda words, **_: keys_of(words),
    "random_unwrap": words_of,
    "random_bits": _if_threefry(_bits),
    "random_split": _if_threefry(lambda keys, shape, **_: keys_of(np.stack(_counted(keys, shape), -1))),
    "random_fold_in": _if_threefry(lambda keys, data: keys_of(np.stack(_hashed(keys, data), -1))),
}
