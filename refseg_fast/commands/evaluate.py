"""python -m refseg_fast.evaluate"""

import json
from collections.abc import Sequence
from typing import Any

from refseg_fast import cli
from refseg_fast.terminal import printable

SPLIT_HELP = "the splits to score (default: the run's validation split, or all of a new file without splits)"
GROUPS_IN_A_LINE = 5


def main(argv: Sequence[str] | None = None) -> None:
    parser = cli.Parser(
        prog=cli.program("evaluate"),
        description="Scores models, or folders of any model's masks, against a dataset's masks. "
        "The main score is IoU: the pixels in both masks, over those in either.",
        epilog="Example: %(prog)s starter --data data.csv --page scores.html",
    )
    add = parser.add_argument
    add(
        "checkpoint",
        nargs="*",
        help="starter, run folders, their model.safetensors or exports; all are scored on the same samples",
    )
    add("--masks", metavar="DIR", action="append", help="scores a folder with one ID.png for each phrase")
    add("--model", metavar="CLASS", help=cli.MODEL_HELP)
    add("--data", metavar="PATH", nargs="+", help="datasets' files or folders (default: the first run's)")
    add("--dataset", help=cli.DATASET_HELP)
    add("--split_by", metavar="NAME", help=cli.SPLIT_BY_HELP)
    add("--split", metavar="NAME", nargs="+", action="extend", default=[], help=SPLIT_HELP)
    add("--skip_broken", action="store_true", help="leave out, and count, missing or broken samples")
    add("--made", action="store_true", help=cli.MADE_HELP)
    add(
        "--by",
        metavar="COLUMN",
        nargs="+",
        action="extend",
        default=[],
        help="also score each value of these columns apart, such as category",
    )
    add(
        "--protocol",
        default="standard",
        help="how masks are cut: standard (default), or as in a paper: vlt or lscm",
    )
    add("--json", action="store_true", help="print one line of JSON per split")
    add("--results", metavar="FILE", help="write every expression's result to this new JSON Lines file")
    add("--page", metavar="FILE", help="write the scores and the worst and best cases to this new HTML file")
    add(
        "--shuffle_sentences",
        action="store_true",
        help="ask with unrelated phrases, to see how much the model reads them",
    )
    add("--device", default="auto", help=cli.DEVICE_HELP)
    add("--precision", default="float32", help="float32 (default), bfloat16 or float16")
    add("--batch_size", metavar="N", type=int, default=16, help="expressions at a time (default: 16)")
    add(
        "--workers",
        metavar="N",
        type=int,
        help="processes that load the photos (default: as suits the device)",
    )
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
