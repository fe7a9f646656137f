"""The option `shapes`: which sizes of the arguments are variables, and what values a call gives them."""

import dataclasses
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
from jax import export

from jaxshape import compat
from jaxshape.analysis.sizes import Shape, Size, known_less, known_unequal
from jaxshape.compat.sizes import evaluate_size, size_variables
from jaxshape.rewrite.errors import Refusal
from jaxshape.rewrite.options import as_tuple


class Signature(NamedTuple):
    """The types, structure and static arguments of a call: all that `jax.jit` tells calls apart by."""

    types: tuple[Any, ...]
    tree: Any  # of the traced arguments: a dictionary by position, and one by keyword
    static: tuple[tuple[int | str, type, Any], ...]

    def arguments(self, leaves: Sequence[Any]) -> tuple[list[Any], dict[str, Any]]:
        """The `args` and `kwargs` of a call that has `leaves` for its arrays."""
        by_position, by_keyword = self.tree.unflatten(leaves)
        for key, _, value in self.static:
            (by_position if isinstance(key, int) else by_keyword)[key] = value
        return [by_position[i] for i in range(len(by_position))], by_keyword

    def traced(self) -> Iterator[tuple[int | str, Any]]:
        """The position or keyword of each traced argument, and the tree of its types."""
        for by_key in self.tree.unflatten(self.types):
            yield from by_key.items()


class _Leaf(NamedTuple):
    """An array among the arguments."""

    name: str
    aval: Any
    spec: Any


class ShapeSpec:
    """A `jax.export` shape spec for each positional parameter of a function."""

    def __init__(self, fun: Callable[..., Any], shapes: Any, jit_options: Mapping[str, Any]) -> None:
        if not isinstance(shapes, str | tuple | list):
            raise TypeError(
                f'shapes must be a tuple with a spec for each argument, such as ("b, 10", None), not {shapes!r}'
            )
        self._shapes = shapes
        self._scope = export.SymbolicScope()
        self._parameters = compat.positional_parameters(fun)
        self._static = self._selected(jit_options, "static")
        self._donated = self._selected(jit_options, "donate")
        self.variables = {
            name for spec in jax.tree.leaves(shapes) for size in self._parse(spec) for name in size_variables(size)
        }

    def split(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Signature, list[Any]]:
        """The signature of a call, and its arrays."""
        given: list[dict[Any, Any]] = [dict(enumerate(args)), dict(sorted(kwargs.items()))]
        keys = [(by_key, key) for by_key in given for key in by_key if key in self._static]
        static = tuple((key, type(by_key[key]), by_key.pop(key)) for by_key, key in keys)
        arrays, tree = jax.tree.flatten(given)
        return Signature(tuple(map(jax.typeof, arrays)), tree, static), arrays

    def donated(self, signature: Signature) -> list[bool]:
        """Whether each array of a call is donated."""
        return [key in self._donated for key, types in signature.traced() for _ in jax.tree.leaves(types)]

    def solve(self, signature: Signature) -> tuple[Signature, dict[str, Size]]:
        """The signature with the variables in place of its sizes, and the value of each variable."""
        specs = self._specs_by_key(*signature.arguments(signature.types))
        types, equations = [], []
        for leaf in (leaf for key, tree in signature.traced() for leaf in self._leaves(key, tree, specs.get(key))):
            if leaf.spec is None:
                types.append(leaf.aval)
                continue
            shape = self._fit(leaf, leaf.aval.shape)
            equations += [_Equation(leaf, axis, size, leaf.aval.shape[axis]) for axis, size in enumerate(shape)]
            types.append(leaf.aval.update(shape=shape))
        return signature._replace(types=tuple(types)), self._solve(equations)

    def _parse(self, spec: Any, placeholder: int = 1) -> Shape:
        """The sizes that `spec` spells out, with `placeholder` for each `_` and without a final `...`."""
        if not isinstance(spec, str):
            raise TypeError(f'a spec in shapes must be a string such as "b, 10", or None, not {spec!r}')
        spelled = re.sub(r"(?<!\w)_(?!\w)", str(placeholder), spec).replace("...", "")
        try:
            return export.symbolic_shape(spelled, scope=self._scope)
        except ValueError as error:
            raise Refusal(f"shapes holds {spec!r}, which is not a shape spec: {error}") from None

    def _fit(self, leaf: _Leaf, actual: Shape) -> Shape:
        """The shape that the spec of `leaf` asks for, with the placeholders filled in from `actual`."""
        rank = len(self._parse(leaf.spec))
        if len(actual) < rank or (len(actual) > rank and "..." not in leaf.spec):
            raise Refusal(
                f"argument {leaf.name} has shape {tuple(actual)}, of rank {len(actual)}, "
                f"but its spec {leaf.spec!r} has rank {rank}"
            )
        # JAX can fill them in too, but then it refuses a wrong constant without naming the argument.
        sizes = zip(self._parse(leaf.spec, 1), self._parse(leaf.spec, 2), actual, strict=False)
        return (*(size if size == again else given for size, again, given in sizes), *actual[rank:])

    def _solve(self, equations: Sequence["_Equation"]) -> dict[str, Size]:
        values: dict[str, Size] = {}
        sources: dict[str, _Equation] = {}
        pending = [equation for equation in equations if equation.size is not equation.actual]
        while pending:
            unsolved = []
            for equation in pending:
                unknown = sorted(size_variables(equation.size) - values.keys())
                if len(unknown) == 1 and self._is_linear(equation.size, unknown[0]):
                    values[unknown[0]] = equation.solve_for(unknown[0], values)
                    sources[unknown[0]] = equation
                elif unknown:
                    unsolved.append(equation)
                elif known_unequal(expected := evaluate_size(equation.size, values), equation.actual):
                    origins = [
                        f"; {name} is {values[name]} from axis {source.axis} of {source.leaf.name}"
                        for name, source in sources.items()
                        if name in size_variables(equation.size)
                    ]
                    raise equation.misfit(f"needs {expected}{''.join(origins)}")
            if len(unsolved) == len(pending):
                raise Refusal(
                    f"the variables in {unsolved[0].size} (spec {unsolved[0].leaf.spec!r} of argument "
                    f"{unsolved[0].leaf.name}) cannot be solved for. Give each variable an axis of its own, "
                    'such as "n", "2*n" or "n + 1"'
                )
            pending = unsolved
        return values

    def _is_linear(self, size: Size, name: str) -> bool:
        symbols = {each: export.symbolic_shape(each, scope=self._scope)[0] for each in size_variables(size)}
        return not size_variables(evaluate_size(size, {**symbols, name: symbols[name] + 1}) - size) & {name}

    def _specs_by_key(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[int | str, Any]:
        if isinstance(self._shapes, str):
            return dict.fromkeys([*range(len(args)), *kwargs], self._shapes)
        positions = list(range(max(len(args), len(self._parameters))))
        traced = [i for i in positions if i not in self._static]
        # As with `in_shardings`, static arguments may be left out.
        skipped = [spec for i, spec in enumerate(self._shapes) if i not in traced]
        if len(self._shapes) not in (len(args), len(positions)) or jax.tree.leaves(skipped):
            positions = traced
        if not sum(i < len(args) for i in positions) <= len(self._shapes) <= len(positions):
            raise Refusal(
                f"shapes has {len(self._shapes)} specs, but the call has {len(args)} positional arguments. "
                "Give one for each, and None where no size varies"
            )
        specs: dict[int | str, Any] = dict(zip(positions, self._shapes, strict=False))
        return specs | {name: specs.get(i) for i, name in enumerate(self._parameters)}

    def _leaves(self, key: int | str, value: Any, spec: Any) -> list[_Leaf]:
        if spec is None:
            return [_Leaf("", aval, None) for aval in jax.tree.leaves(value)]
        name = key
        if isinstance(key, int):
            name = self._parameters[key] if key < len(self._parameters) else f"args[{key}]"
        try:
            tree: Any = jax.tree.structure(value)
            specs = tree.flatten_up_to(jax.tree.broadcast(spec, value, lambda item: item is None))
        except ValueError as error:
            raise Refusal(f"the spec {spec!r} does not match the structure of argument {name}") from error
        return [
            _Leaf(f"{name}{jax.tree_util.keystr(path)}", leaf, leaf_spec)
            for (path, leaf), leaf_spec in zip(jax.tree.leaves_with_path(value), specs, strict=True)
        ]

    def _selected(self, jit_options: Mapping[str, Any], kind: str) -> set[int | str]:
        """The parameters that `static_arg...` or `donate_arg...` select, each by its position and by its name."""
        given = (jit_options.get(f"{kind}_{spelling}") for spelling in ("argnums", "argnames"))
        keys = (key for option in given if option is not None for key in as_tuple(option))
        selected = {key + len(self._parameters) if isinstance(key, int) and key < 0 else key for key in keys}
        return selected.union(*(pair for pair in enumerate(self._parameters) if not selected.isdisjoint(pair)))


@dataclasses.dataclass(frozen=True)
class _Equation:
    """The equation `size == actual` between a spec and one axis of an argument."""

    leaf: _Leaf
    axis: int
    size: Size
    actual: Size

    def solve_for(self, name: str, values: Mapping[str, Size]) -> Size:
        offset = evaluate_size(self.size, {**values, name: 0})
        step = evaluate_size(self.size, {**values, name: 1}) - offset
        value, remainder = divmod(self.actual - offset, step) if step != 0 else (1, self.actual - offset)
        if known_unequal(remainder, 0):
            raise self.misfit(f"needs {self.size} for a whole number {name}")
        if known_less(value, 1):
            raise self.misfit(
                f"would make {name} {value}, and a variable is at least 1. A size that may be 0 is '{name} - 1'"
            )
        return value

    def misfit(self, complaint: str) -> Refusal:
        return Refusal(
            f"argument {self.leaf.name} has size {self.actual} on axis {self.axis}, "
            f"but its spec {self.leaf.spec!r} {complaint}"
        )
