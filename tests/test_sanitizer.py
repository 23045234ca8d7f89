"""The CPU kernels under AddressSanitizer."""

import pytest

from refseg_fast.ops.registry import CPU
from tests.cuda import sanitized

pytestmark = [pytest.mark.toolchain, sanitized.needs_linux]


@pytest.fixture(scope="module")
def libraries(tmp_path_factory):
    return sanitized.build("_refseg_fast_cpu", tmp_path_factory.mktemp("sanitized_cpu"))


def test_operator_tests_pass_on_every_instruction_set(libraries):
    # What is left out spends its time in torch's compiler, and gives the kernels nothing new.
    arguments = ["tests/ops", "-rpf", "-k", "not opcheck and not compile"]
    report = sanitized.succeed(sanitized.run_pytest([libraries], *arguments, REFSEG_FAST_TEST_BACKENDS="cpu"))
    for name in CPU.instruction_sets():
        assert f"test_matches_float64[cpu-{name}-" in report


def test_a_planted_overrun_is_caught(libraries):
    program = """if True:
        import torch
        from refseg_fast import ops
        pixels = torch.ones(1, 9, 16)
        pixels.untyped_storage().resize_(pixels.nbytes - 4)
        ops.gather(torch.ones(1, 2, 16), pixels)
    """
    report = sanitized.python([libraries], "-c", program).stdout
    assert "ERROR: AddressSanitizer" in report
    assert "csrc/cpu/" in report
