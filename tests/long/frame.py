"""What the long runs share. Import it first: it sets XLA's flags."""

import os
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))
# Compiling is most of the time. Without LLVM's optimizer, XLA still makes the same choices of passes and kernels.
os.environ.setdefault("XLA_FLAGS", "--xla_force_host_platform_device_count=2 --xla_backend_optimization_level=0")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # its idle threads spin

from jaxshape import pipeline
from jaxshape.api.transform import listeners

outcomes = []  # of each program that was lowered
listeners.append(outcomes.append)


def run_tidied_graphs_too():
    """Otherwise the original runs in their place, and a fault in tidying stays hidden until another rule fires."""
    pipeline.Outcome.runnable = property(lambda outcome: outcome.rewritten)


def summary(error):
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
