"""python -m refseg_fast.evaluate"""

import json
from collections.abc import Sequence
from typing import Any

from refseg_fast import cli
from refseg_fast.terminal import printable

SPLIT_HELP = "one or several (default: the run's val_split, or all of a new file without splits)"
GROUPS_IN_A_LINE = 5


def main(argv: Sequence[str] | None = None) -> None:
    parser = cli.Parser(
        prog="python -m refseg_fast.evaluate",
        description="Scores checkpoints, or folders of any model's masks, against a dataset's masks.",
    )
    add = parser.add_argument
    add(
        "checkpoint",
        nargs="*",
        help="starter, run folders or their model.safetensors, scored on the same samples",
    )
    add(
        "--masks", metavar="DIR", action="append", help="a folder with one <expression id>.png per expression"
    )
    add("--model", metavar="CLASS", help=cli.MODEL_HELP)
    add("--data", metavar="PATH", nargs="+", help="datasets' files or folders (default: the first run's)")
    add("--dataset", help="which of the folder's datasets, such as refcoco+ (default: the run's)")
    add("--split_by", metavar="NAME", help="the partition: unc, umd, google or berkeley")
    add("--split", metavar="NAME", nargs="+", action="extend", default=[], help=SPLIT_HELP)
    add("--skip_broken", action="store_true", help="leave out, and count, missing or broken samples")
    add("--made", action="store_true", help="also score the phrases that are made from category names")
    add(
        "--by",
        metavar="COLUMN",
        nargs="+",
        action="extend",
        default=[],
        help="scores by each value, as of category",
    )
    add("--protocol", default="standard", help="from logits to masks: standard (default), vlt or lscm")
    add("--json", action="store_true", help="print one line of JSON per split")
    add("--results", metavar="FILE", help="write every expression's result to this new JSON Lines file")
    add("--page", metavar="FILE", help="write the scores and the worst and best cases to this new HTML file")
    add("--shuffle_sentences", action="store_true", help="a control: ask with unrelated sentences")
    add("--device", default="auto", help="auto, cpu, cuda or cuda:N")
    add("--precision", default="float32", help="float32 (default), bfloat16 or float16")
    add("--batch_size", metavar="N", type=int, default=16, help="expressions at a time (default: 16)")
    add("--workers", metavar="N", type=int, help="loading processes (default: as suits the device)")
    options = vars(parser.parse_intermixed_args(argv))
    as_json, data = options.pop("json"), options["data"] or []
    if len(data) > 1 and not (options["checkpoint"] or options["masks"]):
        # As in `--data PATH RUN`.
        options["checkpoint"] = data.pop()

    from refseg_fast.scoring import evaluate

    def show(scores: dict[str, Any]) -> None:
        readable = _readable(scores, options["by"], names_dataset=len(data) > 1)
        print(json.dumps(scores) if as_json else printable(readable), flush=True)

    evaluate(**options, on_scores=show)


def _readable(scores: dict[str, Any], by: Sequence[str], *, names_dataset: bool) -> str:
    from refseg_fast.scoring.scores import describe, fraction, remarks

    lines = [", ".join(f"Pr@{x} {fraction(share)}" for x, share in scores["precision"].items())]
    for column, groups in scores.get("by", {}).items():
        lines += _table(column, groups) if column in by else [_largest(column, groups)]
    run = f"{scores['run']} on " if "run" in scores else ""
    dataset = f"{scores['dataset']} " if names_dataset else ""
    return "\n  ".join([run + dataset + describe(scores), *lines, *remarks(scores)])


def _largest(column: str, groups: dict[str, Any]) -> str:
    shown = [f"{_one_line(value)} {group['mean_iou']:.3f}" for value, group in groups.items()][
        :GROUPS_IN_A_LINE
    ]
    if len(groups) > len(shown):
        shown.append(f"and {len(groups) - len(shown):,} more with --by {column}")
    return f"by {column}: {', '.join(shown)}"


def _table(column: str, groups: dict[str, Any]) -> list[str]:
    from refseg_fast.scoring.scores import METRICS, fraction

    metrics = {key: name for key, name in METRICS.items() if key in next(iter(groups.values()))}
    lines = ["  ".join(["expressions", *metrics.values(), _one_line(column)])]
    for value, group in groups.items():
        cells = [fraction(group[key]).rjust(len(name)) for key, name in metrics.items()]
        lines.append("  ".join([f"{group['samples']:11,}", *cells, _one_line(value)]))
    return lines


def _one_line(text: str) -> str:
    return " ".join(text.split())
