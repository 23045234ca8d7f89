"""python -m refseg_fast.evaluate"""

from collections.abc import Sequence

from refseg_fast import cli


def main(argv: Sequence[str] | None = None) -> None:
    parser = cli.Parser(
        prog="python -m refseg_fast.evaluate",
        description="Scores a checkpoint, or a folder of any model's masks, against a dataset's masks.",
    )
    scored = parser.add_mutually_exclusive_group(required=True)
    scored.add_argument("checkpoint", nargs="?", help="a run folder or its model.safetensors")
    scored.add_argument("--masks", metavar="DIR", help="a folder with one <expression id>.png per expression")
    add = parser.add_argument
    add("--data", metavar="PATH", help="a dataset's folder or a JSON Lines file (default: the run's)")
    add(
        "--dataset",
        metavar="NAME",
        help="refcoco, refcoco+, refcocog, refclef or referit (default: the run's)",
    )
    add("--split_by", metavar="NAME", help="the partition: unc, umd, google or berkeley")
    add("--split", metavar="NAME", nargs="+", default=["val"], help="one or several (default: val)")
    add(
        "--skip_broken",
        action="store_true",
        help="leave out, and count, samples with missing or broken files",
    )
    add(
        "--protocol",
        choices=("standard", "vlt", "lscm"),
        default="standard",
        help="from logits to masks (default: standard)",
    )
    add("--json", action="store_true", help="print one line of JSON per split")
    add("--results", metavar="FILE", help="write every expression's result to this new JSON Lines file")
    add(
        "--shuffle_sentences",
        action="store_true",
        help="a control: ask for each mask with an unrelated sentence",
    )
    add("--device", default="auto", help="auto, cpu, cuda or cuda:N")
    add(
        "--precision",
        choices=("float32", "bfloat16", "float16"),
        default="float32",
        help="(default: float32)",
    )
    add(
        "--batch_size",
        metavar="N",
        type=cli.at_least(1),
        default=16,
        help="expressions at a time (default: 16)",
    )
    add(
        "--workers",
        metavar="N",
        type=cli.at_least(0),
        help="loading processes (default: as suits the device)",
    )
    arguments = parser.parse_args(argv)

    from refseg_fast.scoring.report import evaluate

    evaluate(arguments)


if __name__ == "__main__":
    cli.run(main, memory_remedy="lower --batch_size")
