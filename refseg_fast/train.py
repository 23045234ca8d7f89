"""python -m refseg_fast.train"""

import sys
from collections.abc import Sequence

from refseg_fast import cli


def main(argv: Sequence[str] | None = None) -> int:
    from refseg_fast.training.arguments import parse_config

    config = parse_config(sys.argv[1:] if argv is None else argv)
    # Imported late, so that --help and a mistyped flag do not wait for it.
    from refseg_fast.training.run import train

    return train(config)


if __name__ == "__main__":
    cli.run(
        main, memory_remedy="cut each batch into more passes with --accumulate, or lower --recipe.batch_size"
    )
