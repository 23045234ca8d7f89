"""An evaluation from start to finish."""

import contextlib
import json
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch

from refseg_fast import devices
from refseg_fast.checkpoints import Checkpoint, load_checkpoint
from refseg_fast.data.datasets import DataConfig, open_split
from refseg_fast.data.formats.source import UnknownSplit
from refseg_fast.data.records import Split
from refseg_fast.errors import InputError
from refseg_fast.files import write_atomically
from refseg_fast.inference.logits import DEFAULT_BATCH_SIZE
from refseg_fast.models.registry import ModelChoice
from refseg_fast.scoring.evaluation import score_masks, score_model
from refseg_fast.scoring.published import published
from refseg_fast.scoring.scores import Result, summarize
from refseg_fast.scoring.training_data import (
    is_training_file,
    lacks_splits,
    run_division,
    run_settings,
    with_training_data,
)
from refseg_fast.settings import Settings, from_settings, require_at_least, take_settings, user_path
from refseg_fast.terminal import is_first_process, say
from refseg_fast.text import parsers

Scores = dict[str, Any]


@dataclass(kw_only=True)
class ScoringConfig:
    protocol: Literal["standard", "vlt", "lscm"] = "standard"
    precision: Literal["float32", "bfloat16", "float16"] = "float32"
    batch_size: int = DEFAULT_BATCH_SIZE
    workers: int | None = None
    shuffle_sentences: bool = False

    def __post_init__(self) -> None:
        require_at_least(1, self, "", "batch_size")
        require_at_least(0, self, "", "workers")


def evaluate(
    checkpoint: str | Path | None = None,
    *,
    masks: str | Path | None = None,
    model: ModelChoice | None = None,
    split: str | Sequence[str] = (),
    results: str | Path | None = None,
    device: str = "auto",
    on_scores: Callable[[Scores], None] | None = None,
    **settings: Any,
) -> list[Scores]:
    """Each split's scores, as `evaluate --json` prints them. The keywords are the command's flags.

    `on_scores` gets each split's as soon as they are known, in the first process alone.
    """
    data = from_settings(DataConfig, take_settings(DataConfig, settings))
    config = from_settings(ScoringConfig, settings)
    if (checkpoint is None) == (masks is None):
        raise InputError("give either a checkpoint or a folder of masks")
    _check_options(config, has_masks=masks is not None, model=model)
    results = None if results is None else user_path(results, "--results")
    if results and (results.exists() or not results.parent.is_dir()):
        raise InputError(f"--results must be a new file in a folder that exists, and {results} is not")
    loaded, run, max_words = None, {}, None
    if checkpoint is not None:
        loaded = load_checkpoint(checkpoint, model)
        run, max_words = run_settings(checkpoint), loaded.tokenizer.max_words
    # All are opened first, so that a wrong name shows at once.
    splits = _open_splits(data, [split] if isinstance(split, str) else list(split), loaded, run)
    all_scores, lines = [], []
    with _process_device(device) as chosen_device:
        for samples in splits:
            say(samples.report(max_words))
            if loaded:
                each, details = _run_model(loaded, samples, chosen_device, config)
            else:
                each, details = score_masks(user_path(masks, "--masks"), samples), {"masks": str(masks)}
            scores = summarize(each, samples.name, config.protocol)
            scores |= {"dataset": samples.dataset, "partition": samples.partition, "notes": samples.notes}
            all_scores.append(scores | details)
            lines += [json.dumps({"split": samples.name, **r._asdict(), "iou": r.iou}) + "\n" for r in each]
            if on_scores and is_first_process():
                on_scores(all_scores[-1])
        if results and is_first_process():
            write_atomically(results, "".join(lines))
    return all_scores


def _check_options(config: ScoringConfig, *, has_masks: bool, model: ModelChoice | None) -> None:
    for_a_model = {
        "model": model,
        "shuffle_sentences": config.shuffle_sentences,
        "precision": config.precision != "float32",
    }
    for name, is_set in for_a_model.items():
        if has_masks and is_set:
            raise InputError(f"--{name} does nothing to --masks, which are scored as they are: leave it out")


def _open_splits(data: DataConfig, names: list[str], loaded: Checkpoint | None, run: Settings) -> list[Split]:
    """A dataset without splits is scored whole, unless the model trained on it or `train` is asked for."""
    parser, training = (loaded.tokenizer.parser, loaded.training) if loaded else (parsers.RULES, {})
    was_named = data.data is not None
    if loaded:
        data = with_training_data(data, loaded, run)
    is_unsplit, is_the_run_s = was_named and lacks_splits(data), not was_named
    if loaded and was_named:
        has_its_name = Path(str(data.data)).name == training.get("dataset")
        is_the_run_s = is_training_file(data, loaded) if is_unsplit else has_its_name
    if is_unsplit and not is_the_run_s and "train" not in names:
        if len(names) > 1:
            raise InputError(f"{data.data} has no splits, and is scored whole: leave out --split")
        return [open_split(data, names[0] if names else "all", parser, "whole")]
    division = run_division(training) if is_the_run_s else "by_content"
    if names:
        return [open_split(data, name, parser, division) for name in names]
    try:
        return [open_split(data, run.get("val_split", "val"), parser, division)]
    except UnknownSplit:
        if not was_named:
            raise
        return [open_split(data, "val", parser, division)]


@contextlib.contextmanager
def _process_device(name: str) -> Iterator[torch.device]:
    device = devices.pick_device(name)
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield device
        return
    from accelerate import PartialState

    processes = PartialState(cpu=device.type == "cpu", timeout=devices.WAIT_FOR_OTHERS)
    yield processes.device
    processes.destroy_process_group()


def _run_model(
    checkpoint: Checkpoint, split: Split, device: torch.device, config: ScoringConfig
) -> tuple[list[Result], dict[str, Any]]:
    checkpoint.model.place(device)
    if config.workers is None:
        config.workers = devices.default_workers(device)
    results = score_model(checkpoint, split, **vars(config))
    model = checkpoint.model.config
    return results, {
        "model": model.model,
        "backbone": model.backbone.name,
        "backbone_weights": model.backbone.weights,
        "seed": checkpoint.training.get("seed"),
        "dtype": config.precision,
        "batch_size": config.batch_size,
        "shuffled_sentences": config.shuffle_sentences,
        "images_seen_in_training": split.count_among(checkpoint.training_images),
        "published": published(checkpoint, split, config.protocol),
    }
