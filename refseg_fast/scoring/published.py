"""The papers' own results: VLT's Table 4 and LSCM's Table 1."""

from typing import Any

from refseg_fast.checkpoints import Checkpoint
from refseg_fast.data.records import Split

METRICS = {"vlt": "mean_iou", "lscm": "overall_iou"}

RESULTS = {
    ("vlt", "refcoco", "unc"): {"val": 65.65, "testA": 68.29, "testB": 62.73},
    ("vlt", "refcoco+", "unc"): {"val": 55.50, "testA": 59.20, "testB": 49.36},
    ("vlt", "refcocog", "umd"): {"val": 52.99, "test": 56.65},
    ("vlt", "refcocog", "google"): {"val": 49.76},
    ("lscm", "refcoco", "unc"): {"val": 61.47, "testA": 64.99, "testB": 59.55},
    ("lscm", "refcoco+", "unc"): {"val": 49.34, "testA": 53.12, "testB": 43.50},
    ("lscm", "refcocog", "google"): {"val": 48.05},
    ("lscm", "referit", None): {"test": 66.57},
    ("lscm", "refclef", "berkeley"): {"test": 66.57},
}

BACKBONES = {
    "vlt": "a Darknet trained for detection on COCO",
    "lscm": "a DeepLab ResNet-101 trained on Pascal VOC",
}


def published(checkpoint: Checkpoint, split: Split, protocol: str) -> dict[str, Any] | None:
    """The paper's figure, if it has one for this model, protocol and split."""
    config = checkpoint.model.config
    percent = RESULTS.get((config.model, split.dataset, split.partition), {}).get(split.name)
    if percent is None or protocol != config.model:
        return None
    weights = {"pretrained": "timm's ImageNet weights", "random": "random weights"}.get(
        config.backbone.weights, config.backbone.weights
    )
    differences = (
        f"the paper has {BACKBONES[config.model]} and GloVe; "
        f"this is the {checkpoint.training.get('preset')} preset with "
        f"{config.backbone.name} from {weights} and {config.text.vectors} word vectors"
    )
    return {"metric": METRICS[config.model], "value": round(percent / 100, 4), "differences": differences}
