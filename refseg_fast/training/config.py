"""Everything that a training run can be told."""

from dataclasses import dataclass, field
from typing import Literal

from refseg_fast.data.datasets import DataConfig
from refseg_fast.errors import InputError
from refseg_fast.models import ModelConfig, model_preset
from refseg_fast.models.presets import Preset
from refseg_fast.training.recipes import Recipe, recipe_preset

# What may differ when a run resumes.
FREE_ON_RESUME = (
    "out",
    "resume",
    "max_steps",
    "device",
    "precision",
    "accumulate",
    "workers",
    "compile",
    "save_minutes",
)


@dataclass(kw_only=True)
class RunConfig:
    """The run.

    Attributes:
        preset: The source of every default: tiny without --data, and small with it.
        out: The run folder. By default a new one under runs/.
        epochs: The schedule's length, in place of the recipe's.
        max_steps: Stops at this step. A run stopped early can be resumed with a larger number.
        seed: For the first weights, the order of the data, augmentation and dropout.
        resume: Continues the run in --out, or the latest one under runs/.
        init: A checkpoint to fine-tune. It sets the model, and new words join its vocabulary.
        train_split: The split to learn from.
        val_split: The split that picks the best weights.
        device: auto, cpu, cuda or cuda:N.
        precision: Of training; auto takes half precision where the hardware gains. Validation is in float32.
        accumulate: Passes into which each process cuts its batch, to save memory.
        workers: Loading processes. By default, as suits the device.
        compile: Compiles the model, with CUDA graphs on a GPU. The first steps take minutes.
        save_minutes: The longest time between two saves of the state.
    """

    preset: Preset = "tiny"
    out: str | None = None
    epochs: int | None = None
    max_steps: int | None = None
    seed: int = 0
    resume: bool = False
    init: str | None = None
    train_split: str = "train"
    val_split: str = "val"
    device: str = "auto"
    precision: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    accumulate: int | None = None
    workers: int | None = None
    compile: bool = False
    save_minutes: float = 10.0


@dataclass(kw_only=True)
class TrainConfig(ModelConfig, DataConfig, RunConfig):
    """A training run."""

    recipe: Recipe = field(default_factory=Recipe)

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, least in {
            "epochs": 1,
            "max_steps": 1,
            "accumulate": 1,
            "seed": 0,
            "workers": 0,
            "save_minutes": 0,
        }.items():
            if getattr(self, name) is not None and getattr(self, name) < least:
                raise InputError(f"{name} must be at least {least}, not {getattr(self, name)}")

    def schedule_length(self, steps_per_epoch: int) -> int:
        """Stopping early does not shorten the schedule, so such a run is the start of the whole one."""
        if self.epochs is not None:
            return self.epochs * steps_per_epoch
        return max(self.recipe.epochs * steps_per_epoch, self.recipe.min_steps, self.max_steps or 1)


def preset_config(model: Literal["vlt", "lscm"], preset: Preset, dataset: str | None = None) -> TrainConfig:
    config = TrainConfig(
        **vars(model_preset(model, preset)), preset=preset, recipe=recipe_preset(model, preset)
    )
    if preset == "paper" and model == "vlt" and (dataset or "").lower() == "refcocog":
        config.text.max_words = 20
    if preset == "paper" and model == "lscm":
        config.max_steps = 700_000
    return config
