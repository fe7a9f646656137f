"""`python -m jaxshape` is the `jaxshape` command."""

import sys

from jaxshape.api.command import main

if __name__ == "__main__":
    sys.exit(main())
