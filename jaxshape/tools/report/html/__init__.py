"""Reports as HTML, for a notebook or a file. They need no network and run no script."""
