"""The native libraries, built with CMake and ninja, and the dependencies. The rest is in pyproject.toml."""

import importlib.metadata
import importlib.util
import os
import runpy
import shutil
import site
import subprocess
import sys
import sysconfig
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

ROOT = Path(__file__).resolve().parent

DEPENDENCIES = [
    "torch>=2.11",
    "torchvision",
    "accelerate>=1.0",
    "filelock>=4.0",
    "huggingface_hub",
    "jinja2>=3.1",
    "jsonargparse[signatures]>=5.0",
    "matplotlib>=3.8",
    "numpy>=1.26",
    "pillow>=12.1",
    "platformdirs",
    "pyarrow>=16",
    "pycocotools>=2.0.8",
    "pyyaml",
    "rich>=13",
    "safetensors>=0.8",
    "scipy",
    "spacy>=3.8.2,<4",
    "tensorboard",
    "timm>=1.0.22",
    "tokenizers",
    "transformers>=5.27.1,<6",
]

# Top-level names: in a checkout, the source folder `refseg_fast/` hides the installed package.
LIBRARIES = [
    Extension("_refseg_fast", sources=[]),
    Extension("_refseg_fast_cpu", sources=[]),
    Extension("_refseg_fast_cuda", sources=[], optional=True),
]


def installed_torch_pin() -> list[str]:
    """Left alone, pip would add the newest torchvision, and replace the user's torch to suit it."""
    # Only in what pip asks for before it resolves. Every wheel stays good for every torch.
    if "PIP_BUILD_TRACKER" not in os.environ or "dist_info" not in sys.argv:
        return []
    # Not sys.path, which is the build environment's.
    folders = [sysconfig.get_path("platlib")]
    if sys.prefix == sys.base_prefix:
        folders.append(site.getusersitepackages())
    versions = {found.name: found.version for found in importlib.metadata.distributions(path=folders)}
    version = versions.get("torch", "0.0").partition("+")[0]
    supported = tuple(map(int, version.split(".")[:2])) >= (2, 11)
    return [f"torch=={version}"] if supported and "torchvision" not in versions else []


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


class UnpinnedWheel(bdist_wheel):
    def run(self) -> None:
        # It would copy the metadata that pip resolved with, and the pin in it.
        self.dist_info_dir = None
        super().run()


setup(
    ext_modules=[] if os.environ.get("REFSEG_FAST_NO_NATIVE") == "1" else LIBRARIES,
    install_requires=DEPENDENCIES + installed_torch_pin(),
    cmdclass={"build_ext": CMakeBuild, "bdist_wheel": UnpinnedWheel},
)
