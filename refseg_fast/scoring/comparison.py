"""A page that shows why: one or several runs' scores, and their telling cases beside the truth."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from refseg_fast.errors import InputError
from refseg_fast.pictures.overlay import thumbnail
from refseg_fast.pictures.page import Case, Gallery, Histogram, Panel, Section, Table, write_page
from refseg_fast.scoring.predictors import Predictor, masks_of, without_phrase_warnings
from refseg_fast.scoring.samples import Sample, Samples
from refseg_fast.scoring.scorer import score
from refseg_fast.scoring.scores import METRICS, Scores, columns_of, fraction, remarks
from refseg_fast.scoring.selection import checked_samples
from refseg_fast.settings import new_file
from refseg_fast.terminal import is_first_process, numbered

CASES = 12
MOST_GROUPS = 200


class Run(NamedTuple):
    name: str
    predict: Predictor
    scores: Scores
    results: Sequence[Mapping[str, Any]]
    """Each sample's, in their order."""


def compare(
    predictors: Mapping[str, Predictor], samples: Iterable[Sample], page: str | Path, **options: Any
) -> dict[str, Scores]:
    """Scores each named function or segmenter as `score` does, and writes the page of `evaluate --page`.

    Args:
        predictors: What `score` takes, by the names that the page shows.
        samples: What `open_dataset` returns, or any of those samples.
        page: A new HTML file.
        **options: The keywords of `score`.

    Returns:
        Each one's scores, by its name.

    Examples:
        >>> from refseg_fast.scoring import compare
        >>> samples = refseg_fast.open_dataset(None, split="val")[:16]
        >>> list(compare({"VLT": refseg_fast.load("runs/vlt-tiny")}, samples, "scores.html"))
        ['VLT']
    """
    if not isinstance(predictors, Mapping) or not predictors:
        raise InputError('give what is compared by name, as in {"mine": predict}')
    path = page_path(page, options.get("shuffle_sentences", False))
    chosen = samples if isinstance(samples, Samples) else checked_samples(samples)
    keeps_results, runs = options.pop("per_expression", False), []
    for name, predict in predictors.items():
        scores = score(predict, chosen, per_expression=True, **options)
        runs.append(Run(name, predict, scores, scores["results"] if keeps_results else scores.pop("results")))
    if is_first_process() or not options.get("across_processes"):
        write_page(path, [section(chosen, runs)])
    return {run.name: run.scores for run in runs}


def page_path(written: str | Path, shuffle_sentences: bool) -> Path:
    if shuffle_sentences:
        raise InputError("--page shows the answers to the real sentences: leave out --shuffle_sentences")
    return new_file(written, "--page")


def section(samples: Sequence[Sample], runs: Sequence[Run]) -> Section:
    scores = runs[0].scores
    metrics = [key for key in METRICS if key in scores]
    rows = [
        [run.name, *map(fraction, [*(run.scores[key] for key in metrics), *run.scores["precision"].values()])]
        for run in runs
    ]
    header = ["run", *(METRICS[key] for key in metrics), *(f"Pr@{x}" for x in scores["precision"])]
    absent = (
        f", {scores['no_target_samples']:,} of them with no target" if "no_target_samples" in scores else ""
    )
    ious = np.array([[result["iou"] for result in run.results] for run in runs])
    counted = numbered(scores["samples"], "expression[|s]")
    return Section(
        title=" ".join(filter(None, [scores["dataset"], scores["partition"], scores["split"]])),
        summary=f"{counted}{absent}, by the {scores['protocol']} protocol",
        scores=Table("", header, rows),
        remarks=[*scores["notes"], *(f"{run.name}: {line}" for run in runs for line in remarks(run.scores))],
        histograms=[
            Histogram(run.name, np.histogram(own, np.arange(11) / 10)[0].tolist())
            for run, own in zip(runs, ious, strict=True)
        ],
        breakdowns=[table for column in scores.get("by", ()) for table in _breakdowns(column, runs)],
        galleries=[
            Gallery(
                title, rule, [_case(samples, index, runs) for index in _on_distinct_photos(order, runs[0])]
            )
            for title, rule, order in _rankings(ious, runs)
            if len(order)
        ],
    )


def _breakdowns(column: str, runs: Sequence[Run]) -> list[Table]:
    """One run's metrics stand side by side. Several runs do so themselves, in a table for each metric."""
    groups, metrics = runs[0].scores["by"][column], [key for key in METRICS if key in runs[0].scores]
    shown = dict(itertools.islice(groups.items(), MOST_GROUPS))
    count = (
        f"{len(groups):,}" if len(groups) == len(shown) else f"the {len(shown)} largest of {len(groups):,}"
    )

    def table(title: str, parts: list[tuple[str, Run, str]]) -> Table:
        rows = [
            [
                value,
                f"{group['samples']:,}",
                *(fraction(run.scores["by"][column][value][key]) for _, run, key in parts),
            ]
            for value, group in shown.items()
        ]
        return Table(
            f"By {column} ({count}){title}", [column, "expressions", *(part[0] for part in parts)], rows
        )

    if len(runs) == 1:
        return [table("", [(METRICS[key], runs[0], key) for key in metrics])]
    return [table(f": {METRICS[key]}", [(run.name, run, key) for run in runs]) for key in metrics]


def _rankings(ious: np.ndarray, runs: Sequence[Run]) -> Iterator[tuple[str, str, np.ndarray]]:
    """Each gallery's title, its rule, and its candidates in order. `ious` is `[runs, samples]`."""
    has_target = np.array([not result["no_target"] for result in runs[0].results])
    wrong = np.array([[r["union"] - r["intersection"] for r in run.results] for run in runs]).sum(0)
    mean, spread = ious.mean(0), np.ptp(ious, axis=0)
    over_runs = ", on average over the runs" if len(runs) > 1 else ""
    # Many answers score 0, and those with the most wrong pixels are the easiest to see.
    rising = np.lexsort([-wrong, mean])
    targets, differing = rising[has_target[rising]], np.argsort(-spread, kind="stable")
    # Cut in half, so that no case of a small dataset is both among the worst and the best.
    worse, better = np.array_split(targets, 2)
    yield "Where the runs differ", "The widest gap in IoU between two runs.", differing[spread[differing] > 0]
    yield "Worst", f"The lowest IoU{over_runs}.", worse
    yield (
        "False finds",
        "The phrase names nothing, and the most was found.",
        rising[~has_target[rising] & (wrong[rising] > 0)],
    )
    yield "Best", f"The highest IoU{over_runs}.", better[::-1]


def _on_distinct_photos(order: np.ndarray, run: Run) -> list[int]:
    """One photo's many phrases would fill a gallery, so its second comes after the others' first."""
    firsts: dict[str, int] = {}
    for index in order.tolist():
        firsts.setdefault(run.results[index]["image"], index)
        if len(firsts) == CASES:
            break
    chosen = list(dict.fromkeys([*firsts.values(), *order[:CASES].tolist()]))[:CASES]
    return order[np.isin(order, chosen)].tolist()


def _case(samples: Sequence[Sample], index: int, runs: Sequence[Run]) -> Case:
    """The runs are asked again, as keeping every mask for the sake of a few would slow all scoring."""
    scene, expression = samples[index].scene, samples[index].expression
    image, ignored = scene.image(), scene.ignore(expression.object)
    truth = thumbnail(image, scene.mask(expression.object), ignored, is_truth=True)
    panels = [Panel(truth, "truth", "no target" if expression.no_target else "")]
    for run in runs:
        with without_phrase_warnings():
            (mask,) = masks_of(run.predict, scene, [expression], run.scores["protocol"])
        result = run.results[index]
        value = f"{'' if result['predicted'] else 'empty, '}IoU {result['iou']:.2f}"
        panels.append(Panel(thumbnail(image, mask.cpu().numpy(), ignored), run.name, value))
    # A page is passed on, so it names no folder of the data.
    source = [Path(scene.name).name, f"ID {expression.id}"]
    columns = columns_of(expression)
    source += [columns[name] for name in runs[0].scores.get("by", ()) if columns.get(name)]
    return Case(expression.text, " · ".join(source), panels)
