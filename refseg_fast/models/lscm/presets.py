"""LSCM's sizes, and the paper's recipe."""

from refseg_fast.models.presets import BASE
from refseg_fast.settings import Settings

_QUICK_TO_LEARN = {"output_features": "multimodal", "unit_variance": True}

PRESETS: dict[str, Settings] = {
    "tiny": {"lscm": _QUICK_TO_LEARN | {"channels": 32, "out_channels": 16, "stride": 4}},
    "small": {"lscm": _QUICK_TO_LEARN | {"channels": 64, "out_channels": 32, "stride": 16}},
    "base": BASE
    | {"lscm": _QUICK_TO_LEARN | {"channels": 64, "out_channels": 32, "stride": 32, "levels": 3}},
    "paper": {
        "image_size": 320,
        "backbone": {"name": "resnet101", "output_stride": 8},
        "text": {"vectors": "glove"},
        "max_steps": 700_000,
        "recipe": {
            "batch_size": 1,
            "min_steps": 800_000,
            "optimizer": "adam",
            "learning_rate": 2.5e-4,
            "schedule": "polynomial",
            "weight_decay": 5e-4,
            "sum_pixels": True,
            "validations": 32,
        },
    },
}
PAPER_ON_REFERIT: Settings = {"train_split": "trainval"}
