import shutil
import subprocess
import sys
from pathlib import Path

from refseg_fast import _native

ROOT = Path(__file__).parents[1]
PROGRAM = """
import torch
from refseg_fast import ops
print(ops.backend_for("gather", torch.ones(1, 1, 1), torch.ones(1, 1, 1)))
"""


def test_libraries_from_other_sources_are_noticed(tmp_path):
    def run():
        installed = Path(_native.bindings().__file__).parent
        code = f"import sys; sys.path.append({str(installed)!r})" + PROGRAM
        return subprocess.run(
            [sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True, check=True
        )

    for folder in ("refseg_fast", "csrc"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    assert run().stdout == "cpu\n"
    with (tmp_path / "csrc" / "cpu" / "gather.h").open("a") as source:
        source.write("// Changed.\n")
    stale = run()
    assert stale.stdout == "torch\n"
    assert "built from other sources" in stale.stderr
