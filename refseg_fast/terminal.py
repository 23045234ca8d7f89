"""Messages and progress. They go to standard error, so that standard output holds results alone."""

import contextlib
import os
import re
import sys
import time
from collections.abc import Callable, Iterator
from datetime import timedelta

SECONDS_BETWEEN_LINES = 15


def is_first_process() -> bool:
    return os.environ.get("RANK", "0") == "0"


def printable(text: str) -> str:
    """Users' text with its control characters spelled out, so that it cannot steer the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


def numbered(count: int, phrase: str) -> str:
    """Makes "1 mask is empty" or "3 masks are empty" of the phrase "[mask is|masks are] empty"."""
    return f"{count:,} " + re.sub(r"\[(.*?)\|(.*?)\]", r"\1" if count == 1 else r"\2", phrase)


def say(message: str) -> None:
    if is_first_process():
        print(printable(message), file=sys.stderr, flush=True)


@contextlib.contextmanager
def progress(label: str, total: int, done: int = 0) -> Iterator[Callable[..., None]]:
    """Yields `advance(count=1, detail="")`. A terminal shows a bar, and a log gets a line now and then."""
    if sys.stderr.isatty() and is_first_process():
        from rich import progress as rich
        from rich.console import Console

        columns = (rich.BarColumn(20), rich.MofNCompleteColumn(), rich.TimeRemainingColumn(), "left")
        detail_column = rich.TextColumn("{task.fields[detail]}", markup=False)
        label_column = rich.TextColumn("{task.description}", markup=False)
        with rich.Progress(
            label_column, *columns, detail_column, console=Console(stderr=True), transient=True
        ) as bar:
            task = bar.add_task(label, total=total, completed=done, detail="")
            yield lambda count=1, detail="": bar.update(task, advance=count, detail=detail)
        return
    start = shown = time.monotonic()
    first = done

    def advance(count: int = 1, detail: str = "") -> None:
        nonlocal done, shown
        done += count
        if time.monotonic() - shown >= SECONDS_BETWEEN_LINES or (detail and done == total):
            shown = time.monotonic()
            left = timedelta(seconds=round((shown - start) / (done - first) * (total - done)))
            say(f"{label} {done}/{total}, {left} left  {detail}".rstrip())

    yield advance
