"""What the build decides about CUDA."""

import sys
from pathlib import Path

import pybind11
import pytest
import torch

from tests.cuda.sanitized import ROOT, configure, needs_linux, run, succeed

pytestmark = needs_linux

CUDA_12_0 = "50;70;75;80;86;89;90"
CUDA_13 = "75;80;86;89;90;100;110;103;120"


@pytest.mark.parametrize(
    ("offered", "requested", "expected"),
    [
        (CUDA_13, "", "75-real;80-real;90-real;90-virtual;100-real;120-real"),
        (CUDA_12_0, "", "75-real;80-real;90-real;90-virtual"),
        (CUDA_13, "8.0;8.6+PTX", "80-real;86-real;86-virtual"),
        (CUDA_12_0, "7.0 9.0 9.0a 12.0", "90-real"),
        (CUDA_13, "Hopper", "90-real;90-virtual"),
        (CUDA_12_0, "6.1", ""),
    ],
)
def test_architectures(offered, requested, expected, tmp_path):
    script = tmp_path / "choose.cmake"
    script.write_text(f"""
        cmake_minimum_required(VERSION 3.25)
        include("{ROOT}/csrc/cuda/architectures.cmake")
        choose_cuda_architectures(chosen "{offered}" "{requested}")
        message("[${{chosen}}]")
    """)
    assert f"[{expected}]" in succeed(run("cmake", "-P", script))


@pytest.mark.parametrize(
    ("variables", "torch_libraries", "reason"),
    [
        ({"REFSEG_FAST_NO_CUDA": "1"}, ["cpu", "cuda"], "REFSEG_FAST_NO_CUDA was set"),
        ({}, ["cpu"], "a torch without CUDA"),
        ({"CUDACXX": "no-such-nvcc"}, ["cpu", "cuda"], "found no nvcc"),
        ({"CUDACXX": "false"}, ["cpu", "cuda"], "nvcc failed"),
    ],
)
def test_without_cuda_the_rest_is_built_and_knows_why(variables, torch_libraries, reason, tmp_path):
    (tmp_path / "lib").mkdir()
    for name in torch_libraries:
        (tmp_path / "lib" / f"libtorch_{name}.so").touch()
    (tmp_path / "include").symlink_to(Path(torch.__file__).parent / "include")
    settings = [f"-DTORCH_FOLDER={tmp_path}", f"-Dpybind11_DIR={pybind11.get_cmake_dir()}"]
    settings.append(f"-DPython_EXECUTABLE={sys.executable}")
    succeed(configure(tmp_path / "build", *settings, **{"REFSEG_FAST_NO_CUDA": ""} | variables))
    rules = (tmp_path / "build" / "build.ninja").read_text()
    assert reason in rules
    assert "_refseg_fast_cpu.so" in rules
    assert "_refseg_fast_cuda.so" not in rules
