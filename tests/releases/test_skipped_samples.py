"""A run of 0.1.0 goes on with the samples that it had, although more of its file can now be read."""

import numpy as np
from PIL import Image

from refseg_fast.data.datasets import DataConfig, open_split
from tests.datasets import write_lines


def test_soft_masks_that_it_left_out_stay_out(tmp_path):
    hard = np.zeros((32, 32), np.uint8)
    hard[5:21, 7:18] = 255
    for name in ("photo.png", "mask.png", "mask.jpg"):
        Image.fromarray(hard).save(tmp_path / name)
    lines = [{"image": "photo.png", "text": m, "mask": m, "split": "train"} for m in ("mask.png", "mask.jpg")]
    config = DataConfig(data=str(write_lines(tmp_path / "data.jsonl", lines)), skip_broken=True)
    counts = [
        open_split(config, "train", "rules", rule).expression_count for rule in ("by_name", "by_content")
    ]
    assert counts == [1, 2]
