"""Every test that takes `target` runs on each backend and instruction set that this machine has.

REFSEG_FAST_TEST_BACKENDS, a list with commas, narrows that down.
"""

import os
from dataclasses import dataclass

import pytest
import torch

from refseg_fast.ops.cases import variants
from refseg_fast.ops.registry import BACKENDS, CPU


@dataclass(frozen=True)
class Target:
    backend: str
    device: str
    instruction_set: str | None = None
    dtypes: tuple[torch.dtype, ...] = (torch.float32, torch.bfloat16, torch.float16)

    def __str__(self):
        return f"{self.backend}-{self.instruction_set or self.device}"


def targets():
    # No skip for the CPU kernels: without them the suite must fail.
    found = [Target("torch", "cpu"), *(Target("cpu", "cpu", name) for name in CPU.instruction_sets())]
    found += [
        Target(name, backend.device_type, dtypes=backend.dtypes)
        for name, backend in BACKENDS.items()
        if name != "cpu" and backend.unusable is None
    ]
    wanted = os.environ.get("REFSEG_FAST_TEST_BACKENDS")
    return [target for target in found if not wanted or target.backend in wanted.split(",")]


def select(target):
    if target.instruction_set:
        CPU.library.use_instruction_set(target.instruction_set)
    # Makes torch.empty fill with NaN, so that a result which a Triton kernel forgot to write shows. For the
    # native kernels, whose results it does not reach, the runs under AddressSanitizer do that.
    torch.use_deterministic_algorithms(True, warn_only=True)
    # The CPU kernels divide their work only among several threads.
    threads = torch.get_num_threads()
    torch.set_num_threads(max(threads, 2) if target.backend == "cpu" else threads)
    yield target
    torch.set_num_threads(threads)
    torch.use_deterministic_algorithms(False)
    CPU.library.use_instruction_set(CPU.instruction_sets()[-1])


@pytest.fixture(params=targets(), ids=str)
def target(request):
    yield from select(request.param)


@pytest.fixture(params=[t for t in targets() if t.backend == "cpu"], ids=str)
def cpu_target(request):
    yield from select(request.param)


@pytest.fixture(params=list({t.backend: t for t in targets() if t.backend != "torch"}.values()), ids=str)
def kernel_target(request):
    """Each kernel backend once, for what does not depend on the instruction set."""
    yield from select(request.param)


@pytest.fixture
def pair(request):
    """A variant, and a target that has a kernel for it."""
    variant, target = request.param
    for selected in select(target):
        yield variant, selected


def pytest_generate_tests(metafunc):
    if "pair" in metafunc.fixturenames:
        # The last of a backend's targets is its widest instruction set.
        once = metafunc.definition.get_closest_marker("once_per_backend")
        found = {t.backend if once else t: t for t in targets() if t.backend != "torch"}.values()
        pairs = [(variant, target) for target in found for variant in variants(target.backend)]
        metafunc.parametrize("pair", pairs, ids=lambda pair: f"{pair[1]}-{pair[0]}", indirect=True)


@pytest.fixture(params=[torch.float32, torch.bfloat16, torch.float16], ids=lambda d: str(d)[6:])
def dtype(request, target):
    if request.param not in target.dtypes:
        pytest.skip(f"{target} cannot compute in {request.param}")
    return request.param
