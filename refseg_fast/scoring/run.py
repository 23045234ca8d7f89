"""An evaluation from start to finish."""

import contextlib
import json
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from refseg_fast import devices
from refseg_fast.checkpoints import Checkpoint, read_description
from refseg_fast.data.datasets import DataConfig
from refseg_fast.data.division import Division
from refseg_fast.data.formats.source import UnknownSplit
from refseg_fast.data.long_phrases import report_cut_pieces
from refseg_fast.errors import InputError
from refseg_fast.files import write_atomically
from refseg_fast.inference.segmenter import load
from refseg_fast.models.registry import MODELS, ModelChoice
from refseg_fast.pictures.page import write_page
from refseg_fast.scoring.comparison import Run, page_path, section
from refseg_fast.scoring.predictors import Exported, MaskFolder, Predictor
from refseg_fast.scoring.samples import Samples, open_dataset
from refseg_fast.scoring.scorer import ScoringConfig, check_predictor, checked_columns, score
from refseg_fast.scoring.scores import Scores
from refseg_fast.scoring.training_data import (
    is_training_file,
    lacks_splits,
    run_division,
    run_settings,
    with_training_data,
)
from refseg_fast.settings import Settings, from_settings, new_file, take_settings, user_path
from refseg_fast.terminal import is_first_process, say
from refseg_fast.text import parsers

Paths = str | Path | Sequence[str | Path] | None


def evaluate(
    checkpoint: Paths = None,
    *,
    masks: Paths = None,
    model: ModelChoice | None = None,
    split: str | Sequence[str] = (),
    by: str | Sequence[str] = (),
    made: bool = False,
    results: str | Path | None = None,
    page: str | Path | None = None,
    device: str = "auto",
    on_scores: Callable[[Scores], None] | None = None,
    **settings: Any,
) -> list[Scores]:
    """Does what the `evaluate` command does. The keywords are its flags.

    Args:
        checkpoint: "starter", a run folder or an export, or a list of them.
        masks: A folder with one `ID.png` for each phrase, or a list of such folders.
        on_scores: Gets each result as soon as it is known, in the first process alone.
        **settings: The other flags, such as `data`, `dataset` and `protocol`.

    Returns:
        Each split's scores, run by run, as `evaluate --json` prints them.

    Examples:
        >>> from refseg_fast.scoring import evaluate
        >>> (scores,) = evaluate("runs/vlt-tiny", split="val", device="cpu")
        >>> scores["split"], scores["protocol"]
        ('val', 'standard')
    """
    data = from_settings(DataConfig, take_settings(DataConfig, settings))
    config = from_settings(ScoringConfig, settings)
    checkpoints, folders = _listed(checkpoint), _listed(masks)
    results = None if results is None else new_file(results, "--results")
    page = None if page is None else page_path(page, config.shuffle_sentences)
    if page and results and page.resolve() == results.resolve():
        raise InputError("--page and --results name the same file: give each its own")
    with _process_device(device) as chosen_device:
        predictors = _predictors(checkpoints, folders, model, chosen_device)
        for predict in predictors.values():
            check_predictor(predict, config)
        # The first run says what the data is, and all are scored on the same samples.
        first = next(iter(predictors.values()))
        loaded, run = first.checkpoint if checkpoints else None, {}
        if isinstance(first, Exported):
            run = {"val_split": first.checkpoint.training.get("val_split", "val")}
        elif loaded:
            run = run_settings(checkpoints[0])
        splits = [s for one in data.each() for s in _open_splits(one, _listed(split), loaded, run, made)]
        _check(predictors, splits, by)
        scored = []
        for samples in splits:
            say(samples.split.report(loaded.tokenizer.max_words if loaded else None))
            if loaded:
                report_cut_pieces(samples.split, loaded.tokenizer)
            runs: list[Run] = []
            for name, predict in predictors.items():
                scores = score(
                    predict, samples, by=by, per_expression=True, across_processes=True, **vars(config)
                )
                each = scores.pop("results")
                runs.append(
                    Run(
                        _short_name(name, predictors),
                        predict,
                        ({"run": name} if len(predictors) > 1 else {}) | scores,
                        each,
                    )
                )
                if on_scores and is_first_process():
                    on_scores(runs[-1].scores)
            scored.append(runs)
    if results and is_first_process():
        write_atomically(results, "".join(line for runs in scored for run in runs for line in _lines(run)))
    if page and is_first_process():
        write_page(page, list(map(section, splits, scored)))
        say(f"Wrote {page}")
    return [run.scores for runs in scored for run in runs]


def _listed(given: Any) -> list[Any]:
    if given is None:
        return []
    return list(given) if isinstance(given, list | tuple) else [given]


def _short_name(name: str, names: Iterable[str]) -> str:
    """For the page, without the folders that all runs share."""
    shared = os.path.commonpath([Path(other).absolute().parent for other in names])
    return os.path.relpath(name, shared)


def _lines(run: Run) -> Iterator[str]:
    labels = {key: run.scores[key] for key in ("run", "dataset", "split") if key in run.scores}
    return (json.dumps(labels | dict(result)) + "\n" for result in run.results)


def _predictors(
    checkpoints: list[Any], folders: list[Any], model: ModelChoice | None, device: str | torch.device
) -> dict[str, Predictor]:
    """By the names that the user wrote."""
    names = [str(path) for path in (*checkpoints, *folders)]
    if not names:
        raise InputError("give a checkpoint, or a folder of masks as --masks (see --help)")
    if len(set(names)) < len(names):
        raise InputError(f"{max(names, key=names.count)} is given twice: name each run once")
    if model and not checkpoints:
        raise InputError("--model does nothing to --masks, which are scored as they are: leave it out")
    # A model of one's own is compared with built-in ones, which take no class.
    own = [path for path in checkpoints if model and not _is_built_in(path)] or checkpoints
    segmenters = [load(path, device, model=model if path in own else None) for path in checkpoints]
    return dict(
        zip(names, [*segmenters, *(MaskFolder(user_path(f, "--masks")) for f in folders)], strict=True)
    )


def _is_built_in(checkpoint: str | Path) -> bool:
    """True for an export too. What is neither is refused when it is loaded."""
    with contextlib.suppress(InputError):
        return read_description(checkpoint)["config"].get("model") in MODELS
    return True


def _check(predictors: dict[str, Predictor], splits: list[Samples], by: str | Sequence[str]) -> None:
    """What is wrong with the last run or split shows before the first is scored."""
    for samples in splits:
        checked_columns(by, samples.split)
        for predict in predictors.values():
            if isinstance(predict, MaskFolder):
                predict.require_all(samples.split)


def _open_splits(
    data: DataConfig, names: list[str], loaded: Checkpoint | None, run: Settings, made: bool
) -> list[Samples]:
    """A dataset without splits is scored whole, unless the model trained on it or `train` is asked for."""
    parser, training = (loaded.tokenizer.parser, loaded.training) if loaded else (parsers.RULES, {})
    was_named = data.data is not None
    if loaded:
        data = with_training_data(data, loaded, run)
    is_unsplit, is_the_run_s = was_named and lacks_splits(data), not was_named
    if loaded and was_named:
        has_its_name = Path(str(data.data)).name == training.get("dataset")
        is_the_run_s = is_training_file(data, loaded) if is_unsplit else has_its_name

    def opened(name: str, division: Division) -> Samples:
        options: dict[str, Any] = {"made": made, "skip_broken": data.skip_broken, "parser": parser}
        return open_dataset(data.data, data.dataset, data.split_by, name, division=division, **options)

    if is_unsplit and not is_the_run_s and "train" not in names:
        if len(names) > 1:
            raise InputError(f"{data.data} has no splits, and is scored whole: leave out --split")
        return [opened(names[0] if names else "all", "whole")]
    division = run_division(training) if is_the_run_s else "by_content"
    if names:
        return [opened(name, division) for name in names]
    try:
        return [opened(run.get("val_split", "val"), division)]
    except UnknownSplit:
        if not was_named:
            raise
        return [opened("val", division)]


@contextlib.contextmanager
def _process_device(name: str) -> Iterator[str | torch.device]:
    device = devices.pick_device(name)
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        # For an export, "auto" is the CPU even beside a GPU.
        yield name
        return
    from accelerate import PartialState

    processes = PartialState(cpu=device.type == "cpu", timeout=devices.WAIT_FOR_OTHERS)
    yield processes.device
    processes.destroy_process_group()
