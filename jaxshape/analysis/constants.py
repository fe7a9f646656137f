"""Values that are known before the program runs."""

from typing import Any

import numpy as np
from jax import lax

from jaxshape.analysis.cached import analysis
from jaxshape.ir import compat
from jaxshape.ir.graph import Node, constant_p
from jaxshape.ir.properties import VIEWS


@analysis
def uniform_value(node: Node) -> Any:
    """The NumPy scalar that every element is known to equal, or None."""
    if not compat.is_numeric(node.aval):
        return None
    if node.primitive is constant_p:
        return np.asarray(node.value).astype(node.dtype).reshape(())[()] if node.size == 1 else None
    if node.primitive in VIEWS:
        return uniform_value(node.inputs[0])
    if node.primitive is lax.convert_element_type_p and (value := uniform_value(node.inputs[0])) is not None:
        return _converted(value, node.dtype)
    return None


def _converted(value: Any, dtype: np.dtype) -> Any:
    """Only where the value stays the same: NumPy and XLA differ on the rest."""
    if np.iscomplexobj(value) or not np.isfinite(value):
        return value if value.dtype == dtype else None
    with np.errstate(all="ignore"):
        converted = value.astype(dtype)
    return converted if converted.item() == value.item() else None
