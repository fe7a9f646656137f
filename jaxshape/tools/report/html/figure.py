"""Matplotlib figures as SVG that takes its colours from the page."""

import contextlib
import io
import threading
import warnings
from collections.abc import Iterator

import matplotlib
from matplotlib.figure import Figure

# Matplotlib wants real colours. Each of these stands for a variable of the page's style sheet.
COLOURS = {
    name: "#" + f"{index:02}" * 3
    for index, name in enumerate(("text", "faint", "line", "ours", "bad", "good", "warm"), start=1)
}
_STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "jaxshape",
    "text.parse_math": False,
    "font.size": 9.5,
    "axes.edgecolor": COLOURS["line"],
    "grid.color": COLOURS["line"],
    "grid.linewidth": 0.6,
    "legend.frameon": False,
    **dict.fromkeys(("text.color", "axes.labelcolor", "xtick.color", "ytick.color"), COLOURS["text"]),
}
_SETTINGS_IN_USE = threading.Lock()  # Matplotlib has one set of them for all threads


@contextlib.contextmanager
def drawing(width: float, height: float) -> Iterator[Figure]:
    """A context with a figure of that many inches, which ignores the user's Matplotlib settings."""
    with _SETTINGS_IN_USE, matplotlib.rc_context(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the browser draws the text
        matplotlib.rcdefaults()
        matplotlib.rcParams.update(_STYLE)  # type: ignore[arg-type]
        yield Figure(figsize=(width, height))


def as_svg(figure: Figure, is_cropped: bool = True) -> str:
    """The figure as SVG. Call this inside `drawing`. Cropping it to its contents draws it twice."""
    buffer, box = io.StringIO(), "tight" if is_cropped else None
    metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
    figure.savefig(buffer, format="svg", transparent=True, bbox_inches=box, metadata=metadata)
    head, _, rest = buffer.getvalue().partition("<svg")[2].partition("<style")
    # Matplotlib's style sheet would apply to the whole page.
    svg = f'<svg stroke-linejoin="round"{head}{rest.partition("</style>")[2]}'
    for name, colour in COLOURS.items():
        svg = svg.replace(f": {colour}", f": var(--{name})")
    return svg
