"""What the matplotlib pictures share."""

import contextlib
import io
import textwrap
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from refseg_fast.files import write_atomically
from refseg_fast.terminal import printable

Destination = Path | io.BytesIO

# Users' phrases are text, dollar signs and all.
STYLE: Any = {
    "text.parse_math": False,
    "text.usetex": False,
    "font.size": 9,
    "axes.titlesize": 9,
    "figure.titlesize": 10,
}


@contextlib.contextmanager
def figure(path: Destination, width: float, height: float, dpi: int = 150) -> Iterator[Any]:
    """Yields a figure, sized in inches, and saves it as a PNG."""
    import matplotlib
    from matplotlib.figure import Figure

    with matplotlib.rc_context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        drawn = Figure(figsize=(width, height), dpi=dpi, layout="constrained")
        yield drawn
        encoded = path if isinstance(path, io.BytesIO) else io.BytesIO()
        drawn.savefig(encoded, format="png")
    if isinstance(path, Path):
        write_atomically(path, encoded.getvalue())


def title(text: str) -> str:
    return textwrap.fill(printable(text), 30, max_lines=3, placeholder=" …")


def show(axes: Any, picture: Any, text: str) -> None:
    axes.imshow(picture)
    axes.set_title(title(text))
    axes.set_axis_off()
