import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxshape import merge_shards, remap, split_shards

VALUES = np.arange(128, dtype=np.float32).reshape(16, 8)


def line(start=0, stop=8, step=1):
    return Mesh(np.array(jax.devices()[start:stop:step]), ("x",))


def grid(**options):
    # Not in the order of the device ids, so that mesh order is tested.
    return Mesh(np.array(jax.devices())[[3, 1, 4, 0, 5, 7, 2, 6]].reshape(4, 2), ("x", "y"), **options)


def put(mesh, *spec, values=VALUES):
    return jax.device_put(jnp.array(values), NamedSharding(mesh, P(*spec)))


def like(shape, mesh, *spec, dtype=jnp.float32):
    return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh, P(*spec)))


def pointers(*arrays):
    return {s.device: s.data.unsafe_buffer_pointer() for x in arrays for s in x.addressable_shards}


@pytest.mark.parametrize("donate", [False, True])
@pytest.mark.parametrize(
    ("mesh", "spec", "axis_name", "sections", "expected"),
    [
        (line, ("x",), "x", 4, np.split(VALUES, 4)),
        (line, ("x",), "x", 1, [VALUES]),
        (line, (None, "x"), "x", [1, 5], np.split(VALUES, [1, 5], 1)),
        (line, (), "x", 2, [VALUES] * 2),
        (grid, ("x", "y"), "x", 2, np.split(VALUES, 2)),
        (grid, ("x", "y"), "y", 2, np.split(VALUES, 2, 1)),
        (grid, ("y",), "x", [3], [VALUES] * 2),
        (grid, ("y",), "y", 2, np.split(VALUES, 2)),
        (grid, (("x", "y"),), "x", 2, np.split(VALUES, 2)),
        (grid, (("x", "y"),), "y", 2, [VALUES.reshape(4, 2, 2, 8)[:, i].reshape(8, 8) for i in (0, 1)]),
        (lambda: grid(axis_types=(AxisType.Explicit,) * 2), ("x", "y"), "y", 2, np.split(VALUES, 2, 1)),
    ],
)
def test_split_and_merge_keep_values_and_buffers(mesh, spec, axis_name, sections, expected, donate):
    x = put(mesh(), *spec)
    sharding, buffers = x.sharding, pointers(x)

    parts = split_shards(x, axis_name, sections, donate=donate)
    assert x.is_deleted() == donate
    assert pointers(*parts) == buffers
    for part, values in zip(parts, expected, strict=True):
        np.testing.assert_array_equal(part + 0, values)

    merged = merge_shards(parts, axis_name)
    assert all(part.is_deleted() for part in parts)
    assert (merged.sharding, pointers(merged)) == (sharding, buffers)
    np.testing.assert_array_equal(merged, VALUES)


def test_reuse_leaves_the_input_usable_after_its_views_are_dropped():
    x = put(line(), "x")
    (odd,) = remap([x], [like((8, 8), line(1, 8, 2), "x")], [(0, range(1, 8, 2), 0, range(4))], "reuse")
    np.testing.assert_array_equal(odd, VALUES.reshape(4, 2, 2, 8)[:, 1].reshape(8, 8))
    del odd
    np.testing.assert_array_equal(x + 0, VALUES)


def test_donation_interleaves_two_inputs():
    even, odd = put(line(0, 8, 2), "x"), put(line(1, 8, 2), "x", values=-VALUES)
    buffers = pointers(even, odd)
    mapping = [(0, range(4), 0, range(0, 8, 2)), (1, range(4), 0, range(1, 8, 2))]
    (out,) = remap([even, odd], [like((32, 8), line(), "x")], mapping, "donate")
    assert even.is_deleted() and odd.is_deleted() and pointers(out) == buffers
    blocks = VALUES.reshape(4, 4, 8)
    np.testing.assert_array_equal(out, np.stack([blocks, -blocks], 1).reshape(32, 8))


def test_consuming_a_view_or_its_source_spares_the_other():
    x = put(line(), "x")
    merged = merge_shards(split_shards(x, "x", 2), "x")
    np.testing.assert_array_equal(x + 0, VALUES)
    split_shards(x, "x", 2, donate=True)
    np.testing.assert_array_equal(merged + 0, VALUES)
    with pytest.raises(RuntimeError, match="deleted"):
        x + 0


def test_a_consumed_input_lets_go_of_its_shards():
    x = put(line(), "x")
    shard = weakref.ref(x.addressable_shards[0].data)
    remap([x], [], [], "donate")
    assert shard() is None


def test_single_device_shards_and_scalars():
    scalars = merge_shards(split_shards(put(line(), values=3), "x", 8, donate=True), "x")
    assert scalars + 0 == 3
    x = jnp.arange(3.0)
    (moved,) = remap([x], [x], [(0, range(1), 0, range(1))], "donate")
    assert x.is_deleted() and (moved + 0).tolist() == [0, 1, 2]
    assert moved.addressable_shards[0].data.tolist() == [0, 1, 2]


@pytest.mark.parametrize("context", [jax.disable_jit, lambda: jax.set_mesh(line())])
def test_donation_does_not_depend_on_the_context(context):
    x = put(line(), "x")
    buffers = pointers(x)
    with context():
        merged = merge_shards(split_shards(x, "x", 2, donate=True), "x")
    assert pointers(merged) == buffers
    np.testing.assert_array_equal(merged, VALUES)


def test_donation_spares_a_numpy_view():
    x = put(line(), "x")
    view, buffers = np.asarray(x.addressable_shards[0].data), pointers(x)
    first, second = split_shards(x, "x", 2, donate=True)
    assert x.is_deleted() and pointers(first, second) == buffers
    jax.block_until_ready(jax.jit(jnp.negative, donate_argnums=0)(first))
    np.testing.assert_array_equal(view, VALUES[:2])


@pytest.mark.filterwarnings("error")
def test_keys_and_empty_arrays():
    keys = jax.random.split(jax.random.key(0), 8)
    data = np.array(jax.random.key_data(keys))
    merged = merge_shards(split_shards(jax.device_put(keys, NamedSharding(line(), P("x"))), "x", 2), "x")
    np.testing.assert_array_equal(jax.random.key_data(merged), data)
    empty = put(line(), "x", values=np.zeros((8, 0)))
    assert merge_shards(split_shards(empty, "x", 2), "x").shape == (8, 0)


ALL, HALF = range(8), range(4)


@pytest.mark.parametrize(
    ("outputs", "mapping", "message"),
    [
        ([{}, {}], [(0, ALL, 0, ALL), (0, ALL, 1, ALL)], "shard 0 of input 0 is used twice"),
        ([{}], [(0, HALF, 0, HALF), (0, range(4, 8), 0, HALF)], "shard 0 of output 0 is filled twice"),
        ([{}], [(0, HALF, 0, HALF)], "shard 4 of output 0 is not filled"),
        ([{}], [(0, ALL[::-1], 0, ALL)], "shard 7 of input 0 is on device .*, but shard 0 of output 0"),
        ([{"dtype": jnp.int32}], [(0, ALL, 0, ALL)], r"shard 0 of input 0 is float32\[2, 8\].* int32"),
        ([{"shape": (32, 4)}], [(0, ALL, 0, ALL)], r"shard 0 of output 0 is float32\[4, 4\]"),
        ([{"shape": (2, 8), "spec": None}], [(0, ALL, 0, ALL)], "shard 1 of output 0 are replicas"),
        ([{}], [(0, range(10**15), 0, ALL)], "shard 8 of input 0 does not exist"),
        ([{}], [(0, ALL, 0, range(-1, 7))], "shard -1 of output 0 does not exist"),
        ([{}], [(0, ALL, 0, HALF)], "maps 8 input shards to 4"),
        ([{}], [(0, ALL, -1, ALL)], "names output -1"),
        ([{}], [(0, ALL)], "a mapping entry is"),
    ],
)
def test_a_bad_mapping_is_named_and_consumes_nothing(outputs, mapping, message):
    def output(shape=(16, 8), spec="x", dtype=jnp.float32):
        return like(shape, line(), spec, dtype=dtype)

    x = put(line(), "x")
    with pytest.raises(ValueError, match=message):
        remap([x], [output(**changes) for changes in outputs], mapping, "donate")
    np.testing.assert_array_equal(x, VALUES)


@pytest.mark.parametrize(
    ("action", "error", "message"),
    [
        (lambda x: remap([x], [], [], "copy"), ValueError, "semantics must be"),
        (lambda x: remap([x, x + 1], [], [], "reuse"), ValueError, 'several inputs need "donate"'),
        (lambda x: remap([x, x], [], [], "donate"), ValueError, "inputs 0 and 1 are one array"),
        (
            lambda x: remap([x], [jax.ShapeDtypeStruct((), "f4")], [], "donate"),
            ValueError,
            "needs a sharding",
        ),
        (lambda x: remap([x], [x], [(0, [0], 0, [0])], "donate"), TypeError, "as a range"),
        (lambda x: remap(x, [], [], "donate"), TypeError, "a list of arrays"),
        (lambda x: remap([x, VALUES], [], [], "donate"), TypeError, "input 1 is a ndarray"),
        (jax.jit(lambda x: split_shards(x, "x", 2)), TypeError, "outside of jit"),
        (lambda x: split_shards(x, "z", 2, donate=True), ValueError, "no axis 'z'"),
        (lambda x: split_shards(x, "x", 3, donate=True), ValueError, "3 equal sections"),
        (lambda x: split_shards(x, "x", 0), ValueError, "0 equal sections"),
        (lambda x: split_shards(x, "x", [2, 2]), ValueError, "must rise"),
        (lambda x: split_shards(jnp.ones(4), "x", 2), ValueError, "NamedSharding"),
        (lambda x: merge_shards([], "x"), ValueError, "at least one"),
        (lambda x: merge_shards([x, x + 1], "x"), ValueError, "2 inputs have a shard on device"),
        (lambda x: merge_shards([x, put(line(4, 8), None, "x")], "x"), ValueError, "input 1 has dimensions"),
        (lambda x: merge_shards([x, put(line(4, 6), "x")], "x"), ValueError, "shard 0 of input 1 is float32"),
    ],
)
def test_bad_arguments_are_named_and_consume_nothing(action, error, message):
    x = put(line(0, 4), "x")
    with pytest.raises(error, match=message):
        action(x)
    np.testing.assert_array_equal(x, VALUES)


def test_a_deleted_input_is_refused_before_the_others_are_consumed():
    first, second = put(line(0, 4), "x"), put(line(4, 8), "x")
    second.delete()
    with pytest.raises(ValueError, match="input 1 has been deleted"):
        merge_shards([first, second], "x")
    assert not first.is_deleted()
