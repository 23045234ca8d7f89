"""Everything that a training run can be told."""

from dataclasses import asdict, dataclass
from typing import Literal

import yaml

from refseg_fast.data.datasets import DataConfig
from refseg_fast.errors import InputError
from refseg_fast.models import ModelConfig, SegmentationModel
from refseg_fast.models.registry import MODELS
from refseg_fast.settings import (
    Settings,
    from_settings,
    require_at_least,
    require_at_most,
    take_settings,
    user_path,
)
from refseg_fast.training.recipe import Recipe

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
    "feature_cache_gb",
)


@dataclass(kw_only=True)
class RunConfig:
    """The run.

    Attributes:
        preset: A named set of defaults: tiny, small, base or paper. It is tiny without --data, and
            base with it. A model of your own, and --init from another preset, get small.
        out: The run folder. By default a new one under runs/.
        epochs: How many times to go through the data, in place of the recipe's own length.
        max_steps: Stops at this step. A run stopped early can be resumed with a larger number.
        seed: Decides the first weights, the order of the data, augmentation and dropout.
        resume: Continues the run in --out, or the latest one under runs/.
        init: A checkpoint to fine-tune, or starter. It sets the model, and its score is the one to beat.
        train_split: The split to learn from.
        val_split: The split that picks the best weights.
        device: cpu, cuda or cuda:N. auto takes the GPU, if there is one.
        precision: The precision of training. auto takes half precision where the hardware gains by it.
            Validation is always in float32.
        accumulate: Cuts each batch into this many passes, to save memory.
        workers: How many processes load the photos. By default, as suits the device.
        compile: Compiles the model with torch.compile. The first steps take minutes.
        save_minutes: The longest time between two saves of the state.
        feature_cache_gb: The most disk space for a frozen backbone's features; 0 turns their cache off.
            By default 20 for photos on a CPU, and else 0.
    """

    preset: str = "tiny"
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
    feature_cache_gb: float | None = None

    def __post_init__(self) -> None:
        require_at_least(1, self, "", "epochs", "max_steps", "accumulate")
        require_at_least(0, self, "", "seed", "workers", "feature_cache_gb")
        require_at_most(2**64 - 1, self, "", "seed")
        self.out = self.out and str(user_path(self.out, "out"))
        if not self.save_minutes >= 0:
            raise InputError(f"save_minutes must be at least 0, not {self.save_minutes}")


@dataclass
class TrainConfig:
    """In flags and files, the settings of the first three parts lie side by side."""

    run: RunConfig
    data: DataConfig
    model: ModelConfig
    recipe: Recipe

    def __post_init__(self) -> None:
        if self.recipe.loss_stride > self.model.image_size:
            raise InputError(f"recipe.loss_stride must be at most image_size ({self.model.image_size})")

    @classmethod
    def from_settings(cls, architecture: type[SegmentationModel], settings: Settings) -> "TrainConfig":
        settings = dict(settings)
        config = cls(
            from_settings(RunConfig, take_settings(RunConfig, settings)),
            from_settings(DataConfig, take_settings(DataConfig, settings)),
            ModelConfig.from_settings(architecture, settings),
            from_settings(Recipe, settings.get("recipe", {}), "recipe."),
        )
        for key in sorted(settings.keys() - config.settings().keys(), key=str):
            if owners := [name for name, other in MODELS.items() if other.section == key]:
                raise InputError(
                    f"the {key}.* settings are not those of the model {config.model.model}: "
                    f"leave them out, or pass --model {owners[0]}"
                )
            raise InputError(f"there is no setting {key}: choose from {', '.join(config.settings())}")
        return config

    def settings(self) -> Settings:
        return asdict(self.run) | asdict(self.data) | self.model.settings() | {"recipe": asdict(self.recipe)}

    def yaml(self, **changes: object) -> str:
        return yaml.safe_dump(self.settings() | changes, sort_keys=False, allow_unicode=True)

    def schedule_length(self, steps_per_epoch: int) -> int:
        """Stopping early does not shorten the schedule, so such a run is the start of the whole one."""
        if self.run.epochs is not None:
            return self.run.epochs * steps_per_epoch
        return max(self.recipe.epochs * steps_per_epoch, self.recipe.min_steps, self.run.max_steps or 1)
