"""The CPU time and memory that opening a dataset for the first time takes, in each layout at two sizes.

python -m benchmarks.preparation
"""

import os
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.photos import photo
from refseg_fast.data.datasets import DataConfig, open_split
from tests.datasets import write_json, write_lines, write_refer

PHOTO_COUNTS = (500, 5000)
NAMES = ("dog", "cat", "chair", "cup", "car")
HEIGHT, WIDTH = 240, 320
BACKGROUND = photo(HEIGHT, WIDTH, seed=0)


def picture(number):
    """Each differs, as copies of a photo are prepared as one."""
    return np.roll(BACKGROUND, divmod(number, WIDTH), (0, 1))


def objects(number):
    """Five named outlines of 30 points."""
    rng, angles = np.random.default_rng(number), np.linspace(0, 2 * np.pi, 30)
    circle = np.stack([np.cos(angles), np.sin(angles)], 1)
    return [
        (name, (circle * rng.uniform(20, 40, (30, 1)) + rng.uniform(50, 190, 2)).round(1)) for name in NAMES
    ]


def write_photos(root, count):
    for number in range(count):
        Image.fromarray(picture(number)).save(root / f"{number}.jpg")


def coco(root, count):
    write_photos(root, count)
    images = [{"id": n, "file_name": f"{n}.jpg", "height": HEIGHT, "width": WIDTH} for n in range(count)]
    annotations = [
        {
            "id": n * len(NAMES) + kind,
            "image_id": n,
            "category_id": kind,
            "segmentation": [xy.ravel().tolist()],
        }
        for n in range(count)
        for kind, (_, xy) in enumerate(objects(n))
    ]
    categories = [{"id": kind, "name": name} for kind, name in enumerate(NAMES)]
    write_json(
        root / "instances.json", {"images": images, "annotations": annotations, "categories": categories}
    )


def labelme(root, count):
    write_photos(root, count)
    for n in range(count):
        shapes = [{"label": name, "points": xy.tolist(), "shape_type": "polygon"} for name, xy in objects(n)]
        size = {"imageHeight": HEIGHT, "imageWidth": WIDTH}
        write_json(root / f"{n}.json", {"shapes": shapes, "imagePath": f"{n}.jpg"} | size)


def table(root, count):
    write_photos(root, count)
    rows = [
        {"image": f"{n}.jpg", "text": name, "mask": [xy.ravel().tolist()]}
        for n in range(count)
        for name, xy in objects(n)
    ]
    write_lines(root / "data.jsonl", rows)


def refer(root, count):
    refs = [(n, "train", [xy.ravel().tolist()], [name]) for n in range(count) for name, xy in objects(n)]
    write_refer(root, refs, picture=picture)


def peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3


def cost_of_opening(root):
    os.environ["REFSEG_FAST_CACHE"] = str(root / "cache")
    seconds, megabytes = time.process_time(), peak_megabytes()
    open_split(DataConfig(data=str(root / "data")), "train")
    return f"{time.process_time() - seconds:.1f} s, {peak_megabytes() - megabytes:.0f} MB"


def main():
    # A new process for each job, so that none inherits another's peak of memory.
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
        for write in (coco, labelme, table, refer):
            for count in PHOTO_COUNTS:
                with tempfile.TemporaryDirectory() as name:
                    root = Path(name)
                    (root / "data").mkdir()
                    pool.submit(write, root / "data", count).result()
                    print(f"{write.__name__}, {count} photos:", pool.submit(cost_of_opening, root).result())


if __name__ == "__main__":
    main()
