from pathlib import Path

import pytest

from tests.launch import finish, torchrun

SCRIPT = """
import pathlib, sys
from refseg_fast import {command}
{command}.main(sys.argv[1:])
names = [path.read_text() for path in pathlib.Path("/proc/self/task").glob("*/comm")]
assert not any("gloo" in name for name in names), names
"""


@pytest.mark.skipif(not Path("/proc/self/task").is_dir(), reason="needs Linux's list of threads")
def test_no_thread_of_the_process_group_outlives_a_command(tmp_path, own_data):
    """One that wakes while Python exits aborts the process, after all the work is done."""
    run = tmp_path / "run"
    for command, arguments in {
        "train": ["--data", own_data, "--preset", "tiny", "--max_steps", 1, "--out", run],
        "evaluate": [run],
    }.items():
        (tmp_path / "script.py").write_text(SCRIPT.format(command=command))
        finish(torchrun(2, tmp_path / "script.py", *arguments, "--device", "cpu"))
