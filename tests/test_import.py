from support import python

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
