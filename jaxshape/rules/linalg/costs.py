"""What a solve costs beside a product, once its matrix is factored, and what memory its fallback may take."""

from jaxshape.analysis.sizes import Shape
from jaxshape.analysis.solves import Solve
from jaxshape.backends.cost import Cost, CostModel

_SLOWDOWN = 1.5  # of a large substitution, against a product of as many operations
_SHORT = 64  # the order at which that has grown by 1
_SETUP = 4  # right-hand sides that cost as much as starting a substitution
_SMALL = 2**20  # entries


def is_small(shape: Shape, model: CostModel) -> bool:
    """Whether a fallback may hold a dense matrix of this shape, though the fast form does without it."""
    return model.count(shape) <= _SMALL


def product_cost(model: CostModel, solve: Solve) -> Cost:
    """Returns the cost of multiplying the right-hand sides by an inverse that is already known."""
    order = model.count([solve.order])
    return model.product(1, order, order, model.count([*solve.batch_shape, solve.width]), solve.factors[0].dtype)


def solve_cost(model: CostModel, solve: Solve) -> Cost:
    """Returns the cost of the substitutions, without that of the factorization."""
    order, columns = model.count([solve.order]), model.count(solve.batch_shape) * (model.count([solve.width]) + _SETUP)
    product = model.product(1, order, order, columns, solve.factors[0].dtype)
    seconds = product.seconds * (_SLOWDOWN + _SHORT / max(order, 8)) * (1 if model.is_calibrated else 2)
    return product._replace(seconds=seconds) * (0.5 if solve.triangle else 1)
