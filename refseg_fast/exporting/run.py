"""An export from start to finish."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from refseg_fast.checkpoints import Checkpoint, load_checkpoint
from refseg_fast.data.datasets import DataConfig
from refseg_fast.errors import InputError
from refseg_fast.exporting.checking import largest_difference
from refseg_fast.exporting.graphs import stage_graphs
from refseg_fast.exporting.int8 import quantized
from refseg_fast.extras import import_extra
from refseg_fast.inference.export_folder import Export, is_export, new_folder, save_export
from refseg_fast.inference.exported import ExportedSegmenter
from refseg_fast.inference.segmenter import Segmenter
from refseg_fast.models.registry import MODELS, ModelChoice
from refseg_fast.scoring import open_dataset, score
from refseg_fast.scoring.samples import Samples
from refseg_fast.scoring.training_data import (
    run_division,
    run_settings,
    with_training_data,
)
from refseg_fast.settings import Settings, from_settings, require_at_least, take_settings
from refseg_fast.terminal import say


@dataclass(kw_only=True)
class Int8Config:
    train_split: str | None = None
    val_split: str | None = None
    made: bool = False
    max_loss: float = 0.01

    def __post_init__(self) -> None:
        require_at_least(0, self, "", "max_loss")


class ExportReport(NamedTuple):
    """What `export` returns."""

    folder: Path
    """The exported folder, which `refseg_fast.load` opens."""
    difference: float
    """Between the float32 graphs' logits and the model's, as a share of the largest."""
    iou_before: float | None = None
    """With int8: the checkpoint's mean IoU on the validation split."""
    iou_after: float | None = None
    """With int8: the export's, on the same split."""


def export(
    checkpoint: str | Path,
    out: str | Path,
    *,
    model: ModelChoice | None = None,
    int8: bool = False,
    **settings: Any,
) -> ExportReport:
    """Writes a model as ONNX graphs with its tokenizer, once they have been checked against it.

    It needs the extra `export`.

    Args:
        checkpoint: "starter", a run folder or its model.safetensors.
        out: A new or an empty folder.
        model: The class of a model of your own.
        int8: Makes the large layers compute in 8 bits.
        **settings: The flags that go with `--int8`, such as `data` and `max_loss`.

    Examples:
        >>> from refseg_fast.exporting import export
        >>> export("runs/vlt-tiny", "exported").difference < 0.001
        True
    """
    names = list(settings)
    data = from_settings(DataConfig, take_settings(DataConfig, settings))
    config = from_settings(Int8Config, settings)
    if names and not int8:
        raise InputError(f"--{names[0]} does nothing without --int8: add that, or leave it out")
    if is_export(checkpoint):
        raise InputError(f"{checkpoint} is an export already: give the run folder that it was made from")
    folder = new_folder(out)
    for module in ("onnxruntime", "onnx", "onnxscript"):
        import_extra(module, "export")
    loaded = load_checkpoint(checkpoint, model)
    splits = _train_and_val(data, config, loaded, run_settings(checkpoint)) if int8 else None

    say("Tracing the model")
    exported = as_export(loaded)
    report = ExportReport(folder, largest_difference(exported, loaded.model))
    if splits:
        train, val = splits
        say(f"Calibrating on {train.split.dataset} {train.split.name}")
        exported = quantized(exported, train.split)
        before = score(Segmenter(loaded, loaded.model.device), val)["mean_iou"]
        # As a function, so that it runs in the precision that `load` will choose.
        after = score(ExportedSegmenter(exported).predict, val)["mean_iou"]
        if before is None:
            raise InputError(f"{val.split.name} has no phrase with a target: choose another --val_split")
        if not before - after <= config.max_loss:
            raise InputError(
                f"int8 takes mean IoU on {val.split.name} from {before:.4f} to {after:.4f}, so nothing was "
                f"written: export without --int8, or allow a loss above {config.max_loss} with --max_loss"
            )
        report = report._replace(iou_before=before, iou_after=after)
    save_export(folder, exported)
    return report


def as_export(checkpoint: Checkpoint) -> Export:
    config = checkpoint.model.config
    image_graph, expression_graph = stage_graphs(checkpoint.model)
    return Export(
        image_graph=image_graph,
        expression_graph=expression_graph,
        model=config.model,
        image_size=config.image_size,
        tokenizer=checkpoint.tokenizer,
        allows_bfloat16=config.model in MODELS,
        follows_edges=checkpoint.follows_edges,
        training_images=checkpoint.training_images,
        training=checkpoint.training,
    )


def _train_and_val(
    data: DataConfig, config: Int8Config, checkpoint: Checkpoint, run: Settings
) -> tuple[Samples, Samples]:
    """What is left unsaid is as it was in training."""
    train = config.train_split or run.get("train_split", "train")
    val = config.val_split or run.get("val_split", "val")
    if train == val:
        raise InputError(f"int8 would be calibrated and scored on {val}: give another --val_split")
    options: Settings = dataclasses.asdict(with_training_data(data, checkpoint, run))
    # A dataset without splits is divided as in training, so that no training photo is scored.
    options |= {"parser": checkpoint.tokenizer.parser, "division": run_division(checkpoint.training)}
    path = options.pop("data")
    return (
        open_dataset(path, split=train, made=True, **options),
        open_dataset(path, split=val, made=config.made, **options),
    )
