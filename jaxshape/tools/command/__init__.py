"""The `jaxshape` command and its subcommands."""
