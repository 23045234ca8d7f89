"""refseg-fast COMMAND, which is python -m refseg_fast.COMMAND."""

import argparse
import runpy
import sys

from refseg_fast import __version__, cli

COMMANDS = {
    "predict": "segment what phrases name in photos",
    "demo": "try a model in a browser",
    "train": "train or fine-tune a model",
    "evaluate": "score models, or any model's masks, on a dataset",
    "export": "write a model as ONNX graphs",
    "check": "say which kernels run on this machine, and test them",
}


def main() -> None:
    parser = argparse.ArgumentParser(
        prog=cli.CONSOLE_COMMAND,
        description="Referring segmentation: a photo and a phrase in, that object's mask out.",
        epilog='Each command has its own --help. To begin: %(prog)s predict starter photo.jpg "dog"',
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", title="commands")
    for name, purpose in COMMANDS.items():
        commands.add_parser(name, help=purpose)
    # The other arguments are the command's own.
    command = parser.parse_args(sys.argv[1:2] or ["--help"]).command
    if command is None:
        parser.error("the command must come first")
    del sys.argv[1]
    runpy.run_module(f"refseg_fast.{command}", run_name="__main__")


if __name__ == "__main__":
    main()
