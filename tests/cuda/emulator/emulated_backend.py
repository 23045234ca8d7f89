"""A pytest plugin that makes the emulator the `cuda` backend, and runs each test in both thread orders."""

import importlib.util

import pytest
import torch

from refseg_fast.ops.cuda import CudaBackend
from refseg_fast.ops.registry import BACKENDS


class EmulatedBackend(CudaBackend):
    device_type = "cpu"

    def __init__(self):
        torch.ops.load_library(importlib.util.find_spec("emulated_cuda").origin)
        self._kernels = {}


BACKENDS["cuda"] = EmulatedBackend()


def pytest_generate_tests(metafunc):
    # The planted faults go through the orders themselves, as either one may be the one to catch them.
    if metafunc.definition.path.name != "planted_faults.py":
        metafunc.parametrize("emulate", ["first_to_last", "last_to_first"], indirect=True)


@pytest.fixture(autouse=True)
def emulate(request):
    """Sets the emulator up. On one multiprocessor, small inputs too give a block several tiles."""

    def configure(reverse=None, multiprocessors=1, dropped_barrier="", missing_shared_bytes=0):
        reverse = getattr(request, "param", None) == "last_to_first" if reverse is None else reverse
        BACKENDS["cuda"].library.configure(reverse, multiprocessors, dropped_barrier, missing_shared_bytes)

    configure()
    return configure


def pytest_collection_modifyitems(items):
    # The shared tests that take no backend have nothing to do with the emulator.
    items[:] = [
        item
        for item in items
        if item.path.parent.name == "emulator" or {"target", "kernel_target", "pair"} & set(item.fixturenames)
    ]
