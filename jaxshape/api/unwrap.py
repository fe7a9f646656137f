"""Gets the plain function and the options back from an optimized function, for `explain` and `compare`."""

import inspect
from collections.abc import Callable
from typing import Any

from jaxshape import compat
from jaxshape.compat.traced import argument_keywords
from jaxshape.rewrite.options import as_tuple


def remember(wrapper: Any, fun: Callable[..., Any], keywords: dict[str, Any]) -> Any:
    """Notes on `wrapper` what it was made from, for `unwrap`. It gets the attributes of a function, as under jit."""
    if inspect.isfunction(fun):
        vars(wrapper).update(vars(fun) | vars(wrapper))
    wrapper.__wrapped__ = fun
    wrapper._jaxshape = fun, keywords
    return wrapper


def unwrap(fun: Callable[..., Any]) -> tuple[Callable[..., Any], dict[str, Any]]:
    """The plain function and the keywords of an optimized function.

    A function from `jax.jit` is returned as it is, with its static and donated arguments. Any other has no keywords.
    """
    if inspect.ismethod(fun):
        plain, keywords = unwrap(fun.__func__)
        return (fun, {}) if plain is fun.__func__ and not keywords else _bound(plain, keywords, fun.__self__)
    plain, keywords = getattr(fun, "_jaxshape", (fun, {}))
    # `functools.wraps` copies the note to other wrappers, such as those of `jax.grad`.
    is_ours = getattr(fun, "__wrapped__", None) is plain
    return (plain, dict(keywords)) if is_ours else (fun, argument_keywords(fun))


def _bound(plain: Any, keywords: dict[str, Any], instance: Any) -> tuple[Callable[..., Any], dict[str, Any]]:
    """The bound method and its keywords. The instance is no longer an argument, so the others' positions move down."""
    for name in ("static_argnums", "donate_argnums"):
        if (given := keywords.get(name)) is not None:
            keywords[name] = tuple(position - (position > 0) for position in as_tuple(given) if position)
    own_name = compat.positional_parameters(plain)[:1]
    for name in ("static_argnames", "donate_argnames"):
        if (given := keywords.get(name)) is not None:
            keywords[name] = tuple(x for x in as_tuple(given) if x not in own_name)
    if isinstance(shapes := keywords.get("shapes"), tuple | list) and shapes and shapes[0] is None:
        keywords["shapes"] = shapes[1:]
    return plain.__get__(instance), keywords
