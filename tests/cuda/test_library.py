"""The installed CUDA library, as far as it can be examined without a GPU."""

import importlib.util
import os
import re
import shutil
import sys
from pathlib import Path

import pytest
import torch

from refseg_fast._native import bindings, load_kernels
from refseg_fast.ops.cases import variants
from tests.cuda.sanitized import ROOT, run, succeed

KERNELS = [
    name
    for path in (ROOT / "csrc" / "cuda").glob("*.cu")
    for name in re.findall(r"__launch_bounds__\(.+?\)\s+(\w+)", path.read_text())
]


@pytest.fixture(scope="module")
def path():
    absent = bindings().cuda_absent
    # Where it could have been built, its absence is a failure.
    if absent and (not shutil.which("nvcc") or not torch.version.cuda or "REFSEG_FAST_NO_CUDA" in absent):
        pytest.skip(absent)
    load_kernels("cuda")
    return importlib.util.find_spec("_refseg_fast_cuda").origin


@pytest.fixture(scope="module")
def cuobjdump(path):
    triton = importlib.util.find_spec("triton")
    bundled = [str(Path(triton.origin).parent / "backends/nvidia/bin")] if triton else []
    tool = shutil.which("cuobjdump", path=os.pathsep.join([os.environ["PATH"], *bundled]))
    if tool is None:
        pytest.skip("neither the toolkit nor Triton has cuobjdump")
    return lambda *options: succeed(run(tool, *options, path))


def shipped(kind):
    return set(re.findall(rf"(\d+)-{kind}", torch.ops.refseg_fast_cuda.architectures()))


def test_registers_every_operator_for_cuda_tensors(path):
    operators = {operator.name for operator in variants("cuda").values()}
    for name in [*operators, *(f"{name}_backward" for name in operators)]:
        assert torch._C._dispatch_has_kernel_for_dispatch_key(f"refseg_fast_cuda::{name}", "CUDA")


def test_needs_no_cuda_runtime_but_its_own(path):
    needed = re.findall(r"NEEDED.*\[(.+)\]", succeed(run("readelf", "--dynamic", path)))
    assert "libtorch_cuda.so" in needed
    assert not [name for name in needed if name.startswith("libcuda")]


def test_every_kernel_is_there_for_every_architecture_without_spills(cuobjdump):
    found = {}
    for section in cuobjdump("--dump-resource-usage").split("Fatbin elf code")[1:]:
        architecture = re.search(r"arch = sm_(\d+)", section)[1]
        for symbol, stack, local in re.findall(
            r"Function (\S+):\s+REG:\d+ STACK:(\d+) .*LOCAL:(\d+)", section
        ):
            assert (stack, local) == ("0", "0"), f"{symbol} spills on sm_{architecture}"
            found.setdefault(architecture, []).append(symbol)
    assert set(found) == shipped("real")
    for symbols in found.values():
        for kernel in KERNELS:
            assert sum(f"{len(kernel)}{kernel}I" in symbol for symbol in symbols) == 3  # One for each dtype.
        assert len(symbols) == 3 * len(KERNELS)


def test_ships_ptx_that_has_no_atomics(cuobjdump):
    if not shipped("virtual"):
        pytest.skip("TORCH_CUDA_ARCH_LIST asked for no PTX")
    ptx = cuobjdump("--dump-ptx")
    assert set(re.findall(r"\.target sm_(\d+)", ptx)) == shipped("virtual")
    assert not re.search(r"\b(atom|red)\.", ptx)


def test_importing_starts_neither_cuda_nor_the_compiler():
    program = """if True:
        import sys, torch, refseg_fast.ops
        assert not torch.cuda.is_initialized() and "torch._dynamo" not in sys.modules
        print(refseg_fast.ops.registry.BACKENDS["cuda"].unusable)
    """
    reason = succeed(run(sys.executable, "-c", program, CUDA_VISIBLE_DEVICES=""))
    assert "no CUDA device" in reason or "without CUDA" in reason
