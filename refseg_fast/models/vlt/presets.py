"""VLT's sizes, and the paper's recipe."""

from refseg_fast.models.presets import BASE
from refseg_fast.settings import Settings, merged

_NARROW = {"channels": 64, "heads": 4, "feed_forward": 128, "maps": "dot"}

PRESETS: dict[str, Settings] = {
    "tiny": {"vlt": _NARROW | {"stride": 8, "dropout": 0.0, "decoder_channels": 16}},
    "small": {"vlt": _NARROW | {"decoder_channels": 32}},
    "base": merged(
        BASE, {"vlt": _NARROW | {"stride": 32, "decoder_channels": 16}, "recipe": {"level_weight": 0.25}}
    ),
    "paper": {
        "image_size": 416,
        "backbone": {"name": "darknet53"},
        "text": {"max_words": 15, "vectors": "glove", "frozen": True},
        "recipe": {
            "batch_size": 128,
            "one_per_object": True,
            "epochs": 50,
            "optimizer": "adam",
            "learning_rate": 1e-3,
            "schedule": "tenths",
            "weight_decay": 1e-3,  # The gradient of 5e-4·‖W‖² is 1e-3·W.
            "decay_linear": False,
            "sum_pixels": True,
            "validations": 50,
        },
    },
}
ON_DATASETS: dict[tuple[str, str], Settings] = {
    ("paper", "refcocog"): {"text": {"max_words": 20}},
    # Without the refining round, "nearest the red triangle" stays a guess.
    ("tiny", "shapes"): {
        "additions": {"refine": 1, "channels": 16},
        "recipe": {"optimizer": "muon", "min_steps": 1500},
    },
}
"""What a preset changes on one dataset."""
