"""The presets that every model has. A model adds its own settings to them, and presets of its own."""

from refseg_fast.settings import Settings

SHARED_PRESETS: dict[str, Settings] = {
    "tiny": {
        "image_size": 64,
        "backbone": {"name": "tiny", "weights": "random", "frozen": False},
        "text": {"dimensions": 32},
        "recipe": {
            "batch_size": 64,
            "expressions_per_image": 8,
            "min_steps": 2000,
            "learning_rate": 4e-3,
            "dice": 1.0,
            "clip_norm": 1.0,
            "validations": 4,
        },
    },
    "small": {
        "image_size": 256,
        "backbone": {"name": "resnet18.a1_in1k", "dropout": 0.4},
        "text": {"dimensions": 64},
        "recipe": {
            "batch_size": 32,
            "expressions_per_image": 8,
            "epochs": 25,
            "min_steps": 200,
            "learning_rate": 2e-3,
            "weight_decay": 0.05,
            "loss_stride": 4,
            "dice": 2.0,
            "clip_norm": 1.0,
            "augment": True,
            "views": 4,
        },
    },
}

BASE: Settings = {
    "image_size": 448,
    "backbone": {"name": "facebook/dinov2-small", "image_size": 392, "layers": [4, 9, 12], "dropout": 0.3},
    "text": {"encoder": "google/siglip-base-patch16-224", "recurrent": True},
    "additions": {"similarity": True, "refine": 2, "presence": True, "edges": True},
    "recipe": SHARED_PRESETS["small"]["recipe"]
    | {"epochs": 20, "min_steps": 400, "views": 2, "optimizer": "muon", "learning_rate": 3e-3},
}
