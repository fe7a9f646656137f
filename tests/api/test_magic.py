"""`%%jaxshape`, in a real IPython shell."""

import sys

import pytest
from support import import_or_skip

import jaxshape

interactiveshell = import_or_skip("IPython.core.interactiveshell")
UsageError = import_or_skip("IPython.core.error").UsageError

CELL = """
def power(a, v, times, scale=1.0):
    for _ in range(times):
        a = a @ a
    return scale * (a @ v)

a = jnp.eye(128)
"""


@pytest.fixture
def shell(tmp_path, monkeypatch):
    monkeypatch.setattr("jaxshape.api.compare._TIMING_SECONDS", 0)
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])  # the shell puts its own there
    shell = interactiveshell.InteractiveShell.instance(ipython_dir=str(tmp_path))
    shell.run_cell("%load_ext jaxshape\nimport jax, jax.numpy as jnp").raise_error()
    yield shell
    shell.clear_instance()


def test_the_last_call_is_compared_with_the_options_of_the_line(shell, capsys):
    line = "--explain --families static_argnums=2, disable={'slices'}"
    comparison = shell.run_cell_magic(
        "jaxshape", line, CELL + "y = power(a, *[a[0], 1], scale=2.0).block_until_ready()"
    )
    assert isinstance(comparison, jaxshape.Comparison) and comparison.name == "power"
    assert "contractions" in comparison.families and comparison.max_error == 0
    assert "| return scale * (a @ v)" in capsys.readouterr().out
    assert shell.user_ns["y"][0] == 2 and shell.user_ns["a"].shape == (128, 128)


def test_mistakes_are_refused_before_the_cell_runs(shell):
    for line, cell, complaint in [
        ("", "ran = 1", "ends in a call"),
        ("--fast", "ran = 1\nabs(1)", "no flag --fast"),
        ("numerics=fast", "ran = 1\nabs(1)", "Quote text"),
        ("numerics fast", "ran = 1\nabs(1)", "flags and then keywords"),
    ]:
        with pytest.raises(UsageError, match=complaint):
            shell.run_cell_magic("jaxshape", line, cell)
    with pytest.raises(TypeError, match="Did you mean 'numerics'"):
        shell.run_cell_magic("jaxshape", "numeric='fast'", "ran = 1\nabs(1)")
    assert "ran" not in shell.user_ns


@pytest.mark.parametrize("cell", ["print(jnp.sin(1.0))", "jnp.sin(1.0).sum()"])
def test_a_call_around_the_one_that_was_meant_is_refused(shell, cell):
    with pytest.raises(UsageError, match="would compare only"):
        shell.run_cell_magic("jaxshape", "", cell)


def test_the_options_of_the_line_reach_inside_a_library_function(shell, capsys):
    import_or_skip("equinox")
    shell.user_ns["f"] = jaxshape.equinox.optimize(lambda x, text: x + len(text))
    cell = "y: float = f(jnp.ones(()), 'ab')"
    assert shell.run_cell_magic("jaxshape", "--explain numerics='exact'", cell).max_error == 0
    assert "numerics='exact'" in capsys.readouterr().out and shell.user_ns["y"] == 3
