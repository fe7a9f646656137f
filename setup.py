"""The metadata is in setup.cfg, which cannot both find packages and add one from another folder."""

from setuptools import find_packages, setup

WORKLOADS = "jaxshape.bench.workloads"

setup(packages=[*find_packages(include=["jaxshape*"]), WORKLOADS], package_dir={WORKLOADS: "benchmarks"})
