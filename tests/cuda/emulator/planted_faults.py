"""The emulation catches what it is there to catch. Faults may end the process, so each gets a fork."""

import os
from pathlib import Path

import pytest
import torch

from refseg_fast import ops
from refseg_fast.ops.cases import make_case, relative_error
from tests.variants import WORD_VARIANTS

BARRIERS = [
    f"{path.name}:{number}"
    for path in sorted((Path(__file__).parents[3] / "csrc" / "cuda").glob("*.cu*"))
    for number, line in enumerate(path.read_text().splitlines(), 1)
    if "__syncthreads()" in line
]
MISMATCH, OTHER_ERROR = 3, 4


def outcome(work, capfd):
    """What became of `work`, which returns whether its results were right."""
    child = os.fork()
    if child == 0:
        status = OTHER_ERROR
        try:
            status = 0 if work() else MISMATCH
        finally:
            os._exit(status)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    report = capfd.readouterr().err
    if "ERROR: AddressSanitizer" in report and "csrc/cuda/" in report:
        return "reported"
    return {0: "right", MISMATCH: "wrong"}[status]


def all_right(emulate, dropped_barrier):
    # Two warps; first several tiles to a block, and then enough chunks for the merge to have two warps.
    for multiprocessors, rows in [(1, 70), (16, 130)]:
        for reverse in (False, True):
            emulate(reverse, multiprocessors, dropped_barrier)
            for variant in WORD_VARIANTS:
                if relative_error(make_case(variant, batch=2, words=5, rows=rows, channels=136), "cuda") > 1:
                    return False
    return True


def test_nothing_is_caught_without_a_fault(emulate, capfd):
    assert outcome(lambda: all_right(emulate, ""), capfd) == "right"


@pytest.mark.parametrize("barrier", BARRIERS)
def test_a_missing_barrier_is_caught(barrier, emulate, capfd):
    assert outcome(lambda: all_right(emulate, barrier), capfd) in ("wrong", "reported")


def gather(pixels):
    with ops.use_backend("cuda"):
        return ops.gather(torch.ones(1, 2, 16), pixels)


def test_an_overrun_of_shared_memory_is_caught(emulate, capfd):
    emulate(missing_shared_bytes=16)
    assert outcome(lambda: gather(torch.ones(1, 9, 16)), capfd) == "reported"


def test_an_overrun_of_a_tensor_is_caught(capfd):
    pixels = torch.ones(1, 9, 16)
    pixels.untyped_storage().resize_(pixels.nbytes - 4)
    assert outcome(lambda: gather(pixels), capfd) == "reported"
