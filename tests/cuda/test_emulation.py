"""The CUDA kernels' own source and launches, run on the host under AddressSanitizer."""

import re

import pytest

from tests.cuda import sanitized

pytestmark = [pytest.mark.toolchain, sanitized.needs_linux]

EMULATOR = sanitized.ROOT / "tests" / "cuda" / "emulator"


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    """All in one process, since torch is slow to import under the sanitizer."""
    libraries = sanitized.build("emulated_cuda", tmp_path_factory.mktemp("emulator"))
    tests = ["tests/ops", EMULATOR / "geometry.py", EMULATOR / "planted_faults.py"]
    process = sanitized.run_pytest(
        [libraries, EMULATOR],
        *["-p", "emulated_backend", "-rpfE", *tests],
        REFSEG_FAST_TEST_BACKENDS="cuda",
        OMP_NUM_THREADS="1",
    )
    return sanitized.succeed(process)


@pytest.mark.parametrize("order", ["first_to_last", "last_to_first"])
@pytest.mark.parametrize("name", ["test_contract", "test_semantics", "test_integration", "geometry"])
def test_passes_in_both_thread_orders(report, name, order):
    assert re.search(rf"^PASSED \S+/{name}.py::.*{order}", report, re.MULTILINE)


@pytest.mark.parametrize(
    "fault", ["a_missing_barrier", "an_overrun_of_shared_memory", "an_overrun_of_a_tensor"]
)
def test_planted_faults_are_caught(report, fault):
    assert re.search(rf"^PASSED \S+::test_{fault}_is_caught", report, re.MULTILINE)
