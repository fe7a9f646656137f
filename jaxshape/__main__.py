"""`python -m jaxshape` is the `jaxshape` command."""

import sys

from jaxshape.tools.command.main import main

if __name__ == "__main__":
    sys.exit(main())
