"""`refseg_fast.score`: the scores of a function or a segmenter on any samples."""

import dataclasses
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from refseg_fast import devices
from refseg_fast.checkpoints import Checkpoint
from refseg_fast.data.records import Split
from refseg_fast.errors import InputError
from refseg_fast.inference.logits import DEFAULT_BATCH_SIZE
from refseg_fast.inference.segmenter import Segmenter
from refseg_fast.scoring.evaluation import score_model, score_photos
from refseg_fast.scoring.predictors import Exported, MaskFolder, Predictor, function_of
from refseg_fast.scoring.published import published
from refseg_fast.scoring.samples import Sample
from refseg_fast.scoring.scores import Result, Scores, columns_of, summarize
from refseg_fast.scoring.selection import as_split
from refseg_fast.settings import from_settings, require_at_least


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


def score(
    predict: Predictor,
    samples: Iterable[Sample],
    *,
    by: str | Sequence[str] = (),
    per_expression: bool = False,
    across_processes: bool = False,
    **settings: Any,
) -> Scores:
    """Scores a segmenter, or any function from a photo and phrases to masks.

    Args:
        predict: A segmenter, or a function from a uint8 photo `[H,W,3]` and a list of its E phrases to
            their masks or probabilities `[E,H,W]`.
        samples: What `open_dataset` returns, or any of those samples.
        by: Columns to group the scores by, besides "category".
        per_expression: Adds "results", a dict for each sample in their order.
        across_processes: Shares the work in a process group. Each process must call with the same samples.
        **settings: `protocol`, `shuffle_sentences`; for a segmenter, `precision`, `batch_size`, `workers`.

    Returns:
        What `evaluate --json` prints, such as "mean_iou" and "overall_iou".

    Examples:
        >>> def nothing(image, texts):
        ...     return np.zeros((len(texts), *image.shape[:2]), bool)
        >>> scores = refseg_fast.score(nothing, refseg_fast.open_dataset(None, split="val")[:16])
        >>> scores["samples"], scores["mean_iou"]
        (16, 0.0)
    """
    config, checkpoint = from_settings(ScoringConfig, settings), _checkpoint_of(predict)
    check_predictor(predict, config)
    if isinstance(predict, Exported):
        predict = predict.with_precision(config.precision)
    split, places = as_split(samples, checkpoint.tokenizer.parser if checkpoint else None)
    columns = checked_columns(by, split)
    if checkpoint:
        if config.workers is None:
            config.workers = devices.default_workers(checkpoint.model.device)
        results = score_model(checkpoint, split, **vars(config), across_processes=across_processes)
    else:
        results = score_photos(predict, split, config.protocol, config.shuffle_sentences, across_processes)
    if any("category" in result.columns for result in results):
        columns = list(dict.fromkeys([*columns, "category"]))
    scores = summarize(results, split.name, config.protocol, columns)
    scores |= {"dataset": split.dataset, "partition": split.partition, "notes": list(split.notes)}
    scores |= _details(predict, checkpoint, split, config)
    if per_expression:
        scores["results"] = [_as_dict(results[place]) for place in places]
    return scores


def _checkpoint_of(predict: Predictor) -> Checkpoint | None:
    """For a plain segmenter, whose model takes several photos at a time. A subclass may answer otherwise."""
    if type(predict) is not Segmenter:
        return None
    return dataclasses.replace(predict.checkpoint, tokenizer=predict.tokenizer)


def check_predictor(predict: Predictor, config: ScoringConfig) -> None:
    is_folder = isinstance(predict, MaskFolder)
    if not is_folder and not callable(function_of(predict)):
        raise InputError(
            f"a {type(predict).__name__} cannot be scored: give a function predict(image, texts), "
            "or what refseg_fast.load returns"
        )
    if is_folder and config.shuffle_sentences:
        raise InputError(
            "--shuffle_sentences does nothing to --masks, which are scored as they are: leave it out"
        )
    if config.precision != "float32" and not (_checkpoint_of(predict) or isinstance(predict, Exported)):
        what = "--masks, which are scored as they are" if is_folder else "a function"
        raise InputError(f"--precision does nothing to {what}: leave it out")


def checked_columns(by: str | Sequence[str], split: Split) -> list[str]:
    """A wrong name shows before the model runs."""
    names, known = [by] if isinstance(by, str) else list(by), set[str]()
    for index in range(split.image_count):
        if known.issuperset(names):
            break
        known.update(*map(columns_of, split.scene(index).expressions))
    if unknown := [name for name in names if name not in known]:
        remedy = f"choose from {', '.join(sorted(known))}" if known else "it has none, so leave out --by"
        raise InputError(f"{split.dataset} {split.name} has no column {unknown[0]!r}: {remedy}")
    return names


def _details(
    predict: Predictor, checkpoint: Checkpoint | None, split: Split, config: ScoringConfig
) -> Scores:
    if isinstance(predict, MaskFolder):
        return {"masks": str(predict.path)}
    if isinstance(predict, Exported):
        export = predict.checkpoint
        return {
            "model": export.model,
            "engine": predict.engine,
            "int8": export.int8,
            "seed": export.training.get("seed"),
            "dtype": config.precision,
            "shuffled_sentences": config.shuffle_sentences,
            "images_seen_in_training": split.count_among(export.training_images),
        }
    if checkpoint is None:
        return {"shuffled_sentences": config.shuffle_sentences}
    model = checkpoint.model.config
    return {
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


def _as_dict(result: Result) -> dict[str, Any]:
    return {**result._asdict(), "iou": result.iou}
