"""Measuring, tuning, reports and the `jaxshape` command."""
