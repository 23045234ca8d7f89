"""python -m refseg_fast.train"""

import sys
import warnings
from collections.abc import Sequence
from pathlib import Path

from refseg_fast.cli import command_line
from refseg_fast.commands.train_flags import format_help, parse_settings
from refseg_fast.models.registry import MODELS
from refseg_fast.scoring.scores import describe
from refseg_fast.terminal import printable, say
from refseg_fast.training.resolve import resolve_config

HELP = ("-h", "--help")


def main(argv: Sequence[str] | None = None) -> int:
    """Returns the exit code: 0, or 128 plus the signal that stopped the run."""
    argv = sys.argv[1:] if argv is None else argv
    *files, flags = parse_settings([word for word in argv if word not in HELP])
    print_config = flags.pop("print_config", False)
    if any(word in HELP for word in argv):
        print(format_help(resolve_config(*files, flags | {"resume": False})), end="")
        return 0
    config = resolve_config(*files, flags)
    if print_config:
        print(config.yaml(), end="")
        return 0
    # Imported late, so that --help and a mistyped flag do not wait for it.
    from refseg_fast.training.run import run_training

    # DDP compares strides even along the axes of length one in a 1×1 filter, where they mean nothing.
    warnings.filterwarnings("ignore", "Grad strides do not match bucket view strides")
    result = run_training(config)
    own_model = [] if config.model.model in MODELS else ["--model", flags["model"]]
    if result.stopped_by:
        resume = command_line("train", "--resume", "--out", _argument(result.folder), *own_model)
        say(f"Saved step {result.step:,}. Continue with:\n  {resume}")
        return 128 + result.stopped_by
    if result.scores and result.example:
        image, phrase = result.example
        predict = command_line(
            "predict", _argument(result.folder), _argument(image), phrase.lstrip("-"), *own_model
        )
        print(f"Best, at step {result.scores['step']:,}: {describe(result.scores)}")
        if config.run.init and result.scores["step"] == 0:
            say("Fine-tuning did not beat its start, which is kept. Try a lower --recipe.learning_rate")
        print(printable(f"Try it:\n  {predict}"))
    return 0


def _argument(path: Path) -> str:
    """In a form that cannot be taken for a flag."""
    return f"./{path}" if str(path).startswith("-") else str(path)
