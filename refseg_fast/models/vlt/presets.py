"""VLT's sizes, and the paper's recipe."""

from refseg_fast.settings import Settings

_NARROW = {"channels": 64, "heads": 4, "feed_forward": 128, "maps": "dot"}

PRESETS: dict[str, Settings] = {
    "tiny": {"vlt": _NARROW | {"stride": 8, "dropout": 0.0, "decoder_channels": 16}},
    "small": {"vlt": _NARROW | {"decoder_channels": 32}},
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
PAPER_ON_REFCOCOG: Settings = {"text": {"max_words": 20}}
