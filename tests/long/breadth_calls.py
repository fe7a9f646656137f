"""The public functions of JAX, and arguments to try on them."""

import functools
import importlib
import inspect
import pkgutil
import types

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.spatial.transform import Rotation
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

_PACKAGES = ("numpy", "lax", "nn", "random", "scipy")
# These act outside the program, or give undefined values.
_LEFT_OUT = ("save", "load", "file", "print", "empty", "rng_uniform", "token", "after_all", "dce_sink", "feed")

_rng = np.random.default_rng(0)
_floats = lambda *shape: jnp.asarray(_rng.uniform(0.1, 0.9, shape), "float32")
M, N = (jnp.asarray(x @ x.T / 8 + np.eye(4) / 4, "float32") for x in _rng.uniform(0.1, 0.9, (2, 4, 4)))
V, W, S, CUBE, IMAGE, KERNEL = (
    _floats(4),
    _floats(4),
    _floats(),
    _floats(4, 4, 4),
    _floats(2, 2, 5, 5),
    _floats(2, 2, 3, 3),
)
INTS, INDEX, KEY = jnp.array([2, 0, 3, 1]), jnp.array(1), jax.random.key(0)
COUNTS, COMPLEX, SIMPLEX = jnp.abs(INTS[:, None] - INTS), M + 1j * N, V / V.sum()
_ROWS = lax.ScatterDimensionNumbers((1,), (0,), (0,))
_RAGGED = lax.RaggedDotDimensionNumbers((((1,), (1,)), ((), ())), [0], [0])
_MESH = jax.make_mesh((2,), ("x",), axis_types=(AxisType.Auto,))
_SWAPS = {"ppermute": [(0, 1), (1, 0)], "pshuffle": [1, 0]}
_WINDOW = (2, 2), (1, 1), "SAME"

# By the number of required parameters.
_TEMPLATES = {
    0: [(M,), (V,), (M, N), (V, W), ((3, 4),), (3,)],
    1: [
        (M,),
        (V,),
        (COUNTS,),
        (INTS,),
        (COUNTS > 1,),
        (COMPLEX,),
        (CUBE,),
        ([M, N],),
        (KEY,),
        (4,),
        ((3, 4),),
        (INDEX,),
    ],
    2: [
        *[(M, N), (V, W), (M, V), (COUNTS, COUNTS.T), (INTS, INTS), (INTS, V), (V, INTS), (M, 2), (M, 1), (V, 2)],
        *[
            (INTS, 4),
            (M, (1, 0)),
            (M, (2, 8)),
            (M, (1,)),
            (V, (4, 4)),
            (COUNTS, (1,)),
            (COUNTS > 1, (1,)),
            (M, "int32"),
        ],
        *[([M, N], 0), (KEY, V), (KEY, 3), (KEY, INDEX), (KEY, (3,)), ((3, 4), S), (4, V), (3, 4), (INTS, (2, 2))],
        *[((M, False), V), ((M, INTS), V), (M > 0.3, [M, N][0]), (INTS > 1, M)],
    ],
    3: [
        *[(M, N, M), (V, W, V), (INTS, V, W), (INTS, INTS, V), (M > 0.3, M, N), (M, 0, 1), (M, 1, "int32"), (S, S, 4)],
        *[(M, INDEX, 2), (M, COUNTS, 0), (M, INDEX, V), (M, (INDEX, INDEX), (2, 2)), (M, (0, 1), (2, 3)), (V, W, M)],
        *[(M, M[:2], (INDEX, INDEX)), (KEY, V, W), (KEY, V, M), (KEY, 3, 4), (KEY, S, 3), (V, (4, 4), (1,))],
        *[(INTS, INTS, INTS), (M, V, W), (2, 2, V), ("int32", (3, 4), 1)],
    ],
    4: [(V, W, V, W), (INTS, INTS, V, W), (KEY, V, W, V + 1), (KEY, (3,), 0, 9), (M, V, INDEX, 0), (V, W, V, M)],
}


def _across_devices(collective, *settings):
    on_shard = lambda x: collective(jnp.sin(x), "x", *settings)
    return jax.shard_map(on_shard, mesh=_MESH, in_specs=P("x"), out_specs=P("x")), (M,)


_CALLS = {
    "einsum": lambda f: (f, ("ij,jk->ki", M, N)),
    "apply_along_axis": lambda f: (f, (jnp.sort, 0, M)),
    "apply_over_axes": lambda f: (f, (jnp.sum, M, [0])),
    "piecewise": lambda f: (f, (V, [V > 0.5], [jnp.sin, jnp.cos])),
    "fromfunction": lambda f: (lambda s: f(lambda i, j: i * s + j, (3, 4)), (S,)),
    "vectorize": lambda f: (f(jnp.dot, signature="(n),(n)->()"), (M, V)),
    "frompyfunc": lambda f: (f(lambda a, b: a * b + a, 2, 1).reduce, (M,)),
    "mask_indices": lambda f: (lambda: f(3, jnp.triu, size=6), ()),
    "numpy.select": lambda f: (f, ([V > 0.5], [W])),
    "choose": lambda f: (functools.partial(f, mode="clip"), (INTS, [V, W])),
    "ravel_multi_index": lambda f: (functools.partial(f, mode="clip"), ((INTS, INTS), (4, 4))),
    "bincount": lambda f: (functools.partial(f, length=4), (INTS, V)),
    "tensorinv": lambda f: (f, (M.reshape(4, 2, 2), 1)),
    "cross": lambda f: (f, (M[:, :3], N[:, :3])),
    "unpackbits": lambda f: (f, (INTS.astype("uint8"),)),
    "lax.pad": lambda f: (f, (M, S, [(1, -1, 1), (0, 2, 0)])),
    "associative_scan": lambda f: (f, (jnp.multiply, M)),
    "lax.scan": lambda f: (f, (lambda c, x: (jnp.sin(c) * x, c), V, M)),
    "lax.map": lambda f: (f, (jnp.sin, M)),
    "lax.cond": lambda f: (f, (S > 0.5, jnp.sin, jnp.cos, V)),
    "switch": lambda f: (f, (INDEX, [jnp.sin, jnp.cos, jnp.exp], V)),
    "fori_loop": lambda f: (f, (0, 3, lambda i, x: jnp.sin(x) * i + x, V)),
    "while_loop": lambda f: (f, (lambda x: x.sum() < 9, lambda x: 2 * x, V)),
    "platform_dependent": lambda f: (functools.partial(f, cpu=jnp.sin, default=jnp.cos), (V,)),
    "composite": lambda f: (f(jnp.sin, "test.sine"), (V,)),
    "custom_root": lambda f: (lambda v: f(lambda x: 2 * x - v, v, lambda g, x: x / 2, lambda g, y: y / 2), (V,)),
    "custom_linear_solve": lambda f: (lambda v: f(lambda x: 2 * x, v, lambda _, x: x / 2, symmetric=True), (V,)),
    "lax.reduce": lambda f: (f, (M, 1.0, lambda a, b: a * b + 0, (0,))),
    "reduce_window": lambda f: (f, (M, -np.inf, lax.max, *_WINDOW)),
    "reduce_precision": lambda f: (f, (M, 5, 10)),
    "dot_general": lambda f: (f, (M, N, (((0,), (1,)), ((), ())))),
    "ragged_dot": lambda f: (f, (M, CUBE, jnp.ones(4, int))),
    "lax.fft": lambda f: (f, (COMPLEX, lax.FftType.FFT, (4,))),
    "lax.gather": lambda f: (f, (M, INTS[:, None], lax.GatherDimensionNumbers((1,), (0,), (0,)), (1, 4))),
    "scatter_apply": lambda f: (functools.partial(f, update_shape=(4, 4)), (M, INTS[:, None], jnp.sin, _ROWS)),
    **dict.fromkeys(
        ("scatter", "scatter_add", "scatter_sub", "scatter_mul", "scatter_min", "scatter_max"),
        lambda f: (functools.partial(f, unique_indices=True), (M, INTS[:, None], N, _ROWS)),
    ),
    **dict.fromkeys(
        ("conv", "conv_general_dilated", "conv_transpose"),
        lambda f: (f, (IMAGE[..., :2], KERNEL[..., :2, :2], *_WINDOW[1:])),
    ),
    "conv_with_general_padding": lambda f: (f, (IMAGE, KERNEL, (1, 1), "SAME", None, None)),
    "conv_general_dilated_patches": lambda f: (f, (IMAGE, *_WINDOW)),
    "conv_general_dilated_local": lambda f: (f, (IMAGE, _floats(2, 8, 5, 5), (1, 1), "SAME", (2, 2))),
    "dynamic_update_slice_in_dim": lambda f: (f, (M, N[:2], INDEX, 0)),
    "slice_in_dim": lambda f: (f, (M, 1, 3)),
    "index_take": lambda f: (f, (M, (INTS,), (0,))),
    "dot_product_attention": lambda f: (f, (IMAGE, IMAGE, IMAGE)),
    "map_coordinates": lambda f: (f, (M, [V, W], 1)),
    "eigh_tridiagonal": lambda f: (functools.partial(f, eigvals_only=True), (V, W[:3])),
    "minimize": lambda f: (lambda v: f(lambda x: ((x - v) ** 2).sum(), v * 0, method="BFGS").x, (V,)),
    "expn": lambda f: (f, (2, S)),
    "funm": lambda f: (f, (M, jnp.sin)),
    "wrap_key_data": lambda f: (f, (jax.random.key_data(KEY),)),
    "multinomial.logpmf": lambda f: (f, (INTS, 6, SIMPLEX)),
    "multinomial.pmf": lambda f: (f, (INTS, 6, SIMPLEX)),
    "dsplit": lambda f: (f, (CUBE, 2)),
    "polyfit": lambda f: (f, (V, W, 1)),
    "put_along_axis": lambda f: (functools.partial(f, inplace=False), (M, INTS[:, None], S, 1)),
    "lax.iota": lambda f: (lambda v: f("float32", 4) * v, (V,)),
    "select_n": lambda f: (f, (INTS % 3, V, W, V * W)),
    "lax.squeeze": lambda f: (f, (M[None], (0,))),
    "ragged_dot_general": lambda f: (f, (M, CUBE, jnp.ones(4, int), _RAGGED)),
    "ormqr": lambda f: (f, (M, V, N)),
    "scaled_dot_general": lambda f: (f, (CUBE, CUBE, (((2,), (2,)), ((0,), (0,))))),
    "scaled_matmul": lambda f: (f, (CUBE, CUBE, CUBE[..., :1], CUBE[..., 1:2])),
    "initializers.constant": lambda f: (lambda s, key: f(s)(key, (4, 4)), (S, KEY)),
    "delta_orthogonal": lambda f: (f(), (KEY, (3, 4, 4))),
    "variance_scaling": lambda f: (f(2.0, "fan_in", "truncated_normal"), (KEY, (4, 4))),
    "bessel_jn": lambda f: (functools.partial(f, v=2, n_iter=12), (V + 1,)),
    "sph_harm_y": lambda f: (functools.partial(f, n_max=3), (INTS, INTS // 2, V, W)),
    "zeta": lambda f: (f, (V + 1.5, W)),
    "leslie": lambda f: (f, (V, W[:3])),
    "RegularGridInterpolator": lambda f: (lambda m, at: f([jnp.linspace(0, 1, 4)] * 2, m)(at), (M, N[:, :2])),
    "Rotation": lambda f: (lambda q, v: f.from_quat(q).inv().apply(v), (V, W[:3])),
    "Slerp": lambda f: (lambda q, t: f.init(jnp.linspace(0, 1, 4), Rotation.from_quat(q))(t).as_matrix(), (M, V)),
    "gaussian_kde": lambda f: (lambda data, at: f(data).logpdf(at), (V, W)),
    "with_sharding_constraint": lambda f: (f, (M, NamedSharding(_MESH, P("x")))),
    **dict.fromkeys(("all_gather", "psum", "pmean", "pmax", "pmin"), _across_devices),
    **dict.fromkeys(("ppermute", "pshuffle"), lambda f: _across_devices(f, _SWAPS[f.__name__])),
    "all_to_all": lambda f: _across_devices(f, 0, 1),
    "pswapaxes": lambda f: _across_devices(f, 0),
    "psum_scatter": _across_devices,
    "axis_index": lambda f: _across_devices(lambda x, name: x * f(name)),
    "axis_size": lambda f: _across_devices(lambda x, name: x * f(name)),
    "pcast": lambda f: _across_devices(lambda x, name: x * f(jnp.ones(4), name, to="varying")),
}


def public_functions():
    found = {}
    pending = [(name, importlib.import_module(f"jax.{name}")) for name in reversed(_PACKAGES)]
    while pending:
        path, module = pending.pop()
        for part in pkgutil.iter_modules(getattr(module, "__path__", ())):  # not all are imported with their package
            importlib.import_module(f"{module.__name__}.{part.name}")
        for name in sorted(x for x in dir(module) if not x.startswith("_")):
            member = getattr(module, name, None)
            if isinstance(member, types.ModuleType):
                pending += [(f"{path}.{name}", member)] * (member.__name__ == f"jax.{path}.{name}")
            elif name in _CALLS or (
                callable(member) and not isinstance(member, type) and not any(x in name for x in _LEFT_OUT)
            ):
                found[f"{path}.{name}"] = member
    return found


def calls_of(name, function):
    """Pairs of a function and its arguments, the likeliest first."""
    for ending, adapt in _CALLS.items():
        if f".{name}".endswith(f".{ending}"):
            yield adapt(function)
    try:
        parameters = inspect.signature(function).parameters
    except (TypeError, ValueError):
        return
    required = sum(x.default is x.empty and x.kind <= x.POSITIONAL_OR_KEYWORD for x in parameters.values())
    keywords = {key: value for key, value in {"size": 3, "inplace": False}.items() if key in parameters}
    if name.startswith("random.") and "shape" in parameters and required == 1:
        keywords["shape"] = (3, 4)
    adapted = functools.partial(function, **keywords)
    if name.startswith("nn.initializers."):
        yield function, (KEY, (4, 4))
        yield (lambda key: function()(key, (4, 4))), (KEY,)
    elif isinstance(function, jnp.ufunc):
        required = function.nin
    yield from ((adapted, arguments) for arguments in _TEMPLATES.get(required, ()))
