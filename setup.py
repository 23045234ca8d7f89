"""Compiles the native libraries with CMake and ninja. Everything else is in pyproject.toml."""

import importlib.util
import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

ROOT = Path(__file__).resolve().parent

# Top-level names: in a checkout, the source folder `refseg_fast/` hides the installed package.
LIBRARIES = [
    Extension("_refseg_fast", sources=[]),
    Extension("_refseg_fast_cpu", sources=[]),
    Extension("_refseg_fast_cuda", sources=[], optional=True),
]


def package_folder(name: str) -> Path:
    spec = importlib.util.find_spec(name)
    if spec is None or spec.origin is None:
        raise CompileError(f"The build needs {name}: pip install {name}")
    return Path(spec.origin).parent


class CMakeBuild(build_ext):
    def build_extensions(self) -> None:
        folder = Path(self.build_temp).resolve()
        built = folder / "libraries"
        # A library left by an earlier build, with other settings, must not be shipped.
        shutil.rmtree(built, ignore_errors=True)
        source_digest = runpy.run_path(str(ROOT / "refseg_fast" / "_sources.py"))["source_digest"]
        settings = {
            "CMAKE_LIBRARY_OUTPUT_DIRECTORY": built,
            "Python_EXECUTABLE": sys.executable,
            "pybind11_ROOT": package_folder("pybind11"),
            "TORCH_FOLDER": package_folder("torch"),
            "SOURCE_DIGEST": source_digest(ROOT / "csrc"),
        }
        # --fresh: the cache names the tools of pip's last build environment, which is gone.
        configure = ["cmake", "--fresh", "-G", "Ninja", "-S", ROOT, "-B", folder]
        if subprocess.run(configure + [f"-D{name}={value}" for name, value in settings.items()]).returncode:
            raise CompileError(
                "CMake found no usable C++20 compiler (its report is above). Install g++ 11 or clang 14 "
                "or later, or install without the C++ kernels: REFSEG_FAST_NO_NATIVE=1 pip install ."
            )
        subprocess.run(["cmake", "--build", folder], check=True)
        for library in self.extensions:
            source, target = built / f"{library.name}.so", Path(self.get_ext_fullpath(library.name))
            target.parent.mkdir(parents=True, exist_ok=True)
            target.unlink(missing_ok=True)
            if source.exists() or not library.optional:
                shutil.copy(source, target)


setup(
    ext_modules=[] if os.environ.get("REFSEG_FAST_NO_NATIVE") == "1" else LIBRARIES,
    cmdclass={"build_ext": CMakeBuild},
)
