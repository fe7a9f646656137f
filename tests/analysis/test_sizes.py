import itertools

import pytest
from jax import export

from jaxshape.analysis import sizes

a, b = export.symbolic_shape("a, b")


@pytest.mark.parametrize(
    ("left", "right", "equal", "unequal"),
    [
        (3, 3, True, False),
        (3, 4, False, True),
        (a, a, True, False),
        (a + a, 2 * a, True, False),
        (a, a + 1, False, True),
        (a, 0, False, True),
        (a, b, False, False),
        (a, 1, False, False),
        (a - 1, 0, False, False),
    ],
)
def test_equality_has_three_answers(left, right, equal, unequal):
    assert (sizes.known_equal(left, right), sizes.known_unequal(left, right)) == (equal, unequal)


def test_a_size_that_may_be_zero_is_neither_empty_nor_positive():
    assert sizes.known_positive(a) and sizes.known_zero(a - a)
    assert not sizes.known_positive(a - 1) and not sizes.known_zero(a - 1)
    assert not sizes.known_nonempty((a - 1, 3))
    assert sizes.known_nonempty((a, 3))


def test_constraints_count_as_proof():
    m, n = export.symbolic_shape("m, n", constraints=("m >= n", "n >= m"))
    assert sizes.known_equal(m, n)


def test_variables_of_different_scopes_are_unrelated():
    (other,) = export.symbolic_shape("a")
    assert not sizes.known_equal(a, other) and not sizes.known_unequal(a, other)


def test_shapes():
    assert sizes.same_shape((a, 10), (a, 10))
    assert not sizes.same_shape((a, 10), (b, 10)) and not sizes.same_shape((a,), (a, 1))
    assert sizes.same_count((a, 2, b), (2 * b, a)) and not sizes.same_count((a, b), (2, 3))
    assert sizes.is_static((2, 3)) and sizes.is_static(2) and sizes.is_static(())
    assert not sizes.is_static((2, a)) and not sizes.is_static(a)


def test_every_proof_holds_for_actual_sizes():
    forms = [
        lambda a, b: a,
        lambda a, b: a - 1,
        lambda a, b: a + b,
        lambda a, b: a * b,
        lambda a, b: a // 2,
        lambda a, b: a % 3,
        lambda a, b: 2,
    ]
    for left, right in itertools.product(forms, repeat=2):
        gaps = [right(*values) - left(*values) for values in itertools.product(range(1, 8), repeat=2)]
        pair = left(a, b), right(a, b)
        assert not sizes.known_at_most(*pair) or min(gaps) >= 0
        assert not sizes.known_equal(*pair) or not any(gaps)
        assert not sizes.known_unequal(*pair) or all(gaps)
