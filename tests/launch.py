"""The commands, run in this process for speed or in another one as a user would."""

import os
import subprocess
import sys
from pathlib import Path

ENVIRONMENT = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "OMP_NUM_THREADS": "1"}


def forget_precision():
    """Accelerate keeps a process's first precision for good."""
    from accelerate.state import AcceleratorState

    AcceleratorState._reset_state(reset_partial_state=True)


def train(*arguments):
    from refseg_fast.train import main

    forget_precision()
    return main(["--device", "cpu", *map(str, arguments)])


def parse_config(argv):
    from refseg_fast.commands.train_flags import parse_settings
    from refseg_fast.training.resolve import resolve_config

    return resolve_config(*parse_settings([*map(str, argv)]))


def start(*arguments, **options):
    """Starts `python ARGUMENTS` on this checkout."""
    path = os.pathsep.join(filter(None, [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")]))
    environment = os.environ | ENVIRONMENT | {"PYTHONPATH": path}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, *map(str, arguments)], env=environment, **pipes, **options)


def finish(process, code=0):
    try:
        out, err = process.communicate(timeout=300)
    finally:
        process.kill()
    assert process.returncode == code, err
    return out, err


def torchrun(processes, *arguments):
    launcher = ["-m", "torch.distributed.run", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    return start(*launcher, "--local-addr=127.0.0.1", f"--nproc-per-node={processes}", *arguments)
