"""What the commands share: how the process is set up, and how a failure ends."""

import argparse
import ctypes
import gc
import io
import os
import platform
import shlex
import shutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from refseg_fast._native import NativeUnavailable
from refseg_fast.errors import InputError
from refseg_fast.terminal import printable


def keep_memory_warm() -> None:
    """Spares large CPU tensors their page faults, which can cost more than the work on them.

    The commands do this themselves. In your own program, call it before torch's first allocation. It turns
    on huge pages and tells glibc to keep freed memory, so the process's memory stays at its peak.

    Examples:
        >>> from refseg_fast.cli import keep_memory_warm
        >>> keep_memory_warm()  # doctest: +SKIP
    """
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        mallopt = ctypes.CDLL(None).mallopt
        # Older glibcs take no more than 32 MB.
        if mallopt(mmap_threshold, 1 << 30) or mallopt(mmap_threshold, 1 << 25):
            mallopt(trim_threshold, (1 << 31) - 1)


CONSOLE_COMMAND = "refseg-fast"
MODEL_HELP = "the class of a model of your own, as package.module.Class"
DEVICE_HELP = "cpu, cuda or cuda:N (default: the GPU, if there is one)"
DATASET_HELP = "which of the folder's datasets, such as refcoco+ (default: the run's)"
SPLIT_BY_HELP = "whose division of RefCOCO into splits: unc, umd, google or berkeley"
MADE_HELP = 'also score the phrases that are made from category names, such as "left dog"'


def _by_console_command() -> bool:
    return Path(sys.argv[0]).name == CONSOLE_COMMAND


def program(name: str) -> str:
    """What help calls a command."""
    return f"{CONSOLE_COMMAND} {name}" if _by_console_command() else f"python -m refseg_fast.{name}"


def command_line(name: str, *arguments: str) -> str:
    """A command to paste, which starts the same installation in the same way as this one."""
    if _by_console_command():
        short, path, words = CONSOLE_COMMAND, sys.argv[0], [name]
    else:
        short, path, words = "python", sys.executable, ["-m", f"refseg_fast.{name}"]
    return shlex.join([short if shutil.which(short) == path else path, *words, *arguments])


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message} (see --help)")


def run(main: Callable[[], int | None], *, memory_remedy: str) -> NoReturn:
    """Exits with main's code. What the user can put right ends in one line, with no traceback."""
    keep_memory_warm()
    # At its default pace, the collector spends a second on the objects that the imports make.
    gc.set_threshold(50_000, 20, 20)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)
    except (InputError, NativeUnavailable, OSError) as error:
        message = str(error)
    except (RuntimeError, MemoryError) as error:
        out_of_memory = ("out of memory", "can't allocate memory", "bad_alloc")
        if isinstance(error, RuntimeError) and not any(sign in str(error) for sign in out_of_memory):
            raise
        message = f"out of memory: {memory_remedy}"
    one_line = printable(message).replace("\n", "\\n")
    sys.exit(f"error: {one_line}")
