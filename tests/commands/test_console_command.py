import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import refseg_fast
from refseg_fast.__main__ import COMMANDS
from tests.launch import finish, start

ROOT = Path(__file__).parents[2]


@pytest.fixture
def command(tmp_path):
    """The script that pip writes, on this checkout. Like that one, it does not search the working folder."""
    script = tmp_path / "bin" / "refseg-fast"
    script.parent.mkdir()
    script.write_text("import sys\nfrom refseg_fast.__main__ import main\nsys.exit(main())\n")
    return script


def test_it_lists_the_commands_and_its_version(command):
    listed = finish(start(command))[0]
    assert all(f"\n    {name} " in listed for name in COMMANDS)
    assert finish(start(command, "--version"))[0] == f"refseg-fast {refseg_fast.__version__}\n"
    assert "invalid choice: 'trian'" in finish(start(command, "trian"), 2)[1]


@pytest.mark.parametrize("name", COMMANDS)
def test_each_command_has_its_own_help(command, name):
    assert finish(start(command, name, "--help"))[0].startswith(f"usage: refseg-fast {name} ")


def test_a_mistake_ends_in_one_line(command):
    assert (
        finish(start(command, "demo", "--port", 0), 1)[1] == "error: --port must be from 1 to 65535, not 0\n"
    )


def test_it_trains_a_class_from_the_working_folder_and_prints_a_command_of_its_own_form(command, tmp_path):
    shutil.copy(ROOT / "examples" / "own_model.py", tmp_path / "my_models.py")
    flags = ["--model", "my_models.PixelMatch", "--max_steps", 1, "--device", "cpu"]
    printed = shlex.split(finish(start(command, "train", *flags, cwd=tmp_path))[0].splitlines()[-1])
    assert printed[:2] == [str(command), "predict"]
    assert (tmp_path / finish(start(*printed, cwd=tmp_path))[0].strip()).is_file()


def test_the_installed_command_starts():
    installed = Path(sys.executable).with_name("refseg-fast")
    if not installed.exists():
        pytest.skip("the package is not installed in this environment: pip install .")
    assert subprocess.check_output([installed, "--version"], text=True).startswith("refseg-fast ")
