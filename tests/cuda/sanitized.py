"""Builds a library with AddressSanitizer, and runs Python with the sanitizer's runtime loaded first."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[2]
# The tools that pip installed lie beside Python, which need not be on the PATH.
SEARCH_PATH = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])

needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="the sanitizer is loaded with LD_PRELOAD")


def run(*command, **variables):
    environment = os.environ | {"PATH": SEARCH_PATH} | variables
    return subprocess.run(
        command, cwd=ROOT, env=environment, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    )


def succeed(process):
    assert process.returncode == 0, process.stdout[-8000:]
    return process.stdout


def configure(folder, *settings, **variables):
    torch_folder = f"-DTORCH_FOLDER={Path(torch.__file__).parent}"
    return run("cmake", "-G", "Ninja", "-S", ROOT, "-B", folder, torch_folder, *settings, **variables)


def build(target, folder):
    """The folder that then holds `<target>.so`."""
    libraries = folder / "libraries"
    succeed(configure(folder, "-DSANITIZE=ON", f"-DCMAKE_LIBRARY_OUTPUT_DIRECTORY={libraries}", CXX="g++"))
    succeed(run("cmake", "--build", folder, "--target", target))
    return libraries


def python(folders, *arguments, **variables):
    """Runs Python under the sanitizer. What is in `folders` hides the installed libraries."""
    # The sanitizer can only intercept C++ exceptions if their library is there when it starts.
    runtimes = [
        succeed(run("g++", f"-print-file-name={name}")).strip() for name in ("libasan.so", "libstdc++.so")
    ]
    inherited = filter(None, [os.environ.get("PYTHONPATH")])
    return run(
        sys.executable,
        "-P",
        *arguments,
        LD_PRELOAD=" ".join(runtimes),
        # New memory is filled with NaN, so that reading what was never written shows.
        ASAN_OPTIONS="detect_leaks=0:detect_stack_use_after_return=0:malloc_context_size=0"
        ":malloc_fill_byte=255:max_malloc_fill_size=100000000",
        PYTHONPATH=os.pathsep.join(map(str, [*folders, ROOT, *inherited])),
        PYTEST_DISABLE_PLUGIN_AUTOLOAD="1",
        CUDA_VISIBLE_DEVICES="",
        **variables,
    )


def run_pytest(folders, *arguments, **variables):
    # Capturing at the level of files would swallow the sanitizer's report.
    options = ["-q", "--capture=sys", "-p", "no:cacheprovider", "-o", "pythonpath="]
    return python(folders, "-m", "pytest", *options, *arguments, **variables)
