"""The harness behind `jaxshape bench`."""
