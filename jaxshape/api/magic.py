"""`%load_ext jaxshape`, and the cell magic that it gives."""

import ast
import functools
from collections.abc import Callable
from typing import Any

import jax

from jaxshape.api.compare import compare
from jaxshape.api.explain import explain
from jaxshape.api.libraries import through_libraries
from jaxshape.api.optimize import optimize
from jaxshape.api.options import parse
from jaxshape.api.unwrap import unwrap

_FLAGS = ("--explain", "--families")


def load_ipython_extension(shell: Any) -> None:
    """IPython calls this for `%load_ext jaxshape`."""

    def jaxshape(line: str, cell: str) -> Any:
        """Runs the cell, and compares its last call under `jax.jit` and under `jaxshape.optimize`.

            %%jaxshape --explain --families numerics="fast", static_argnums=1

        `--explain` also shows the rewrites. `--families` also measures what each family of rules gains.
        The rest of the line holds keywords of `optimize`.
        """
        return _run(shell, line, cell)

    jaxshape._ipython_magic_no_var_expand = True  # type: ignore[attr-defined]  # braces here are Python's
    shell.register_magic_function(jaxshape, "cell")


def _run(shell: Any, line: str, cell: str) -> Any:
    from IPython.display import display

    flags, options = _settings(line, shell.user_ns)
    code = shell.transform_cell(cell)
    filename = shell.compile.cache(code, shell.execution_count)  # so that reports can show the cell's lines
    statements = ast.parse(code, filename).body
    call = _last_call(statements)

    def execute(tree: ast.Module | ast.Expression) -> Any:
        mode = "exec" if isinstance(tree, ast.Module) else "eval"
        return eval(compile(ast.fix_missing_locations(tree), filename, mode), shell.user_global_ns, shell.user_ns)

    execute(ast.Module(statements[:-1], []))
    collect = ast.parse("lambda *args, **kwargs: (args, kwargs)", mode="eval").body
    (fun, *args), kwargs = execute(ast.Expression(ast.Call(collect, [call.func, *call.args], call.keywords)))
    if fun is print or isinstance(getattr(fun, "__self__", None), jax.Array):
        outer = "print" if fun is print else "a method of an array"
        raise _usage(f"would compare only {outer}, which is the cell's last call. End the cell in f(x, y) alone.")
    if "--explain" in flags:
        display(_with_options(explain, options)(fun, *args, **kwargs))
    comparison = _with_options(compare, options)(fun, *args, **kwargs)
    if "--families" in flags:
        comparison = comparison.by_family()
    if isinstance(last := statements[-1], ast.Assign | ast.AnnAssign):
        shell.user_ns["_jaxshape_result"] = fun(*args, **kwargs)
        last.value = ast.copy_location(ast.Name("_jaxshape_result", ast.Load()), call)
        execute(ast.Module([last], []))
        del shell.user_ns["_jaxshape_result"]
    return comparison


def _with_options(tool: Callable[..., Any], options: dict[str, Any]) -> Callable[..., Any]:
    """`tool`, applied to the function with these options added.

    They go to the function of plain arrays, which a library's jit holds inside.
    """

    @through_libraries
    @functools.wraps(tool)
    def apply(fun: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        plain, own = unwrap(fun)
        return tool(optimize(plain, **own | options), *args, **kwargs)

    return apply


def _settings(line: str, namespace: dict[str, Any]) -> tuple[list[str], dict[str, Any]]:
    flags, rest = [], line.strip()
    while rest.startswith("-"):
        flag, _, rest = rest.partition(" ")
        if flag not in _FLAGS:
            raise _usage(f"has no flag {flag}. It takes {' and '.join(_FLAGS)}.")
        flags.append(flag)
        rest = rest.strip()
    try:
        keywords = compile(f"(lambda **keywords: keywords)({rest}\n)", "<options>", "eval")
    except SyntaxError:
        raise _usage(
            f'takes flags and then keywords, as in --explain numerics="fast", tune=True. Got: {line}'
        ) from None
    try:
        options = eval(keywords, namespace)
    except NameError as error:
        raise _usage(f'reads its keywords as Python: {error}. Quote text, as in numerics="fast".') from None
    parse(options)  # refuses a bad option before the cell runs
    return flags, options


def _last_call(statements: list[ast.stmt]) -> ast.Call:
    last = statements[-1] if statements else None
    call = last.value if isinstance(last, ast.Expr | ast.Assign | ast.AnnAssign) else None
    if isinstance(call, ast.Call) and isinstance(call.func, ast.Attribute) and call.func.attr == "block_until_ready":
        call = call.args[0] if call.args else call.func.value
    if not isinstance(call, ast.Call):
        raise _usage("needs a cell that ends in a call, such as f(x, y) or z = f(x, y).")
    return call


def _usage(complaint: str) -> Exception:
    from IPython.core.error import UsageError

    return UsageError(f"%%jaxshape {complaint}")
