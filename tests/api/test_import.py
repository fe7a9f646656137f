import sys

import pytest
from support import python

import jaxshape

PROBE = """
import sys
import jax
before = set(sys.modules)
import jaxshape
jax.config.update("jax_num_cpu_devices", 3)  # raises once a backend has started
print(*{name.partition(".")[0] for name in set(sys.modules) - before} - set(sys.stdlib_module_names))
"""


def test_the_import_starts_no_backend_and_loads_no_optional_library():
    done = python("-c", PROBE)
    assert done.returncode == 0, done.stderr
    assert {"jaxshape"} <= set(done.stdout.split()) <= {"jaxshape", "jax", "jaxlib", "numpy", "opt_einsum"}


def test_a_flax_that_does_not_load_is_named(tmp_path, monkeypatch):
    (tmp_path / "site-packages").mkdir()
    (tmp_path / "site-packages" / "flax.py").write_text("import jax; jax.gone")
    monkeypatch.syspath_prepend(tmp_path / "site-packages")
    monkeypatch.delitem(sys.modules, "flax", raising=False)
    with pytest.raises(ImportError, match=r"flax cannot be imported: AttributeError.* supports jax \d"):
        jaxshape.nnx.optimize(lambda x: x)
