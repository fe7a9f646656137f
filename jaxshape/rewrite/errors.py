"""What can go wrong in rewriting."""


class OptimizationWarning(UserWarning):
    """Something could not be done as asked, and the result is right all the same."""


class OptimizationError(RuntimeError):
    """A failure inside jaxshape, or in a rule."""


class MismatchError(AssertionError):
    """Under `check=True`, the rewritten function gave other results than the original."""


class Refusal(ValueError):
    """What the options ask for cannot be done, so that the original may not run in its place either."""
