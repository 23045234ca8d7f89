"""Runs the kernels under Triton's interpreter, in a process of its own as it is chosen before any import."""

import os
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

pytestmark = pytest.mark.toolchain

HERE = Path(__file__).parent


def test_shared_and_edge_tests_pass_under_the_interpreter(tmp_path):
    report = tmp_path / "report.xml"
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", f"--junitxml={report}", "-k", "triton"]
    command += ["-p", "tests.triton_backend.interpreter", "-p", "no:cacheprovider"]
    command += [HERE.parent / "ops", HERE / "test_edges.py"]
    environment = os.environ | {"TRITON_INTERPRET": "1", "REFSEG_FAST_TEST_BACKENDS": "triton"}
    done = subprocess.run(command, cwd=HERE.parents[1], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-8000:] + done.stderr[-2000:]

    tests = list(ElementTree.parse(report).iter("testcase"))
    skipped = [test.get("name") for test in tests if test.find("skipped") is not None]
    assert not skipped
    assert any("bfloat16" in test.get("name") for test in tests)
    files = {test.get("classname").rpartition(".")[2] for test in tests}
    assert files >= {
        "test_contract",
        "test_integration",
        "test_semantics",
        "test_every_operator",
        "test_edges",
    }
