"""What the commands share: how the process is set up, and how a failure ends."""

import argparse
import ctypes
import gc
import io
import os
import platform
import sys
from collections.abc import Callable
from typing import NoReturn

from refseg_fast._native import NativeUnavailable
from refseg_fast.errors import InputError
from refseg_fast.terminal import printable


def keep_memory_warm() -> None:
    """Spares large CPU tensors their page faults, which can cost more than the work on them.

    It must run before torch's first allocation.
    """
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        mallopt = ctypes.CDLL(None).mallopt
        # Older glibcs take no more than 32 MB.
        if mallopt(mmap_threshold, 1 << 30) or mallopt(mmap_threshold, 1 << 25):
            mallopt(trim_threshold, (1 << 31) - 1)


MODEL_HELP = "the class of a model of your own, as package.module.Class"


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
