"""python -m refseg_fast.train"""

from collections.abc import Sequence

from refseg_fast import cli


def main(argv: Sequence[str] | None = None) -> int:
    # It imports torch, which must wait until `cli.run` has set the process up.
    from refseg_fast.commands import train

    return train.main(argv)


if __name__ == "__main__":
    cli.run(
        main, memory_remedy="cut each batch into more passes with --accumulate, or lower --recipe.batch_size"
    )
