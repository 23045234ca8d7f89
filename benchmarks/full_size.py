"""Start-up and loading at RefCOCO's full size, on a stand-in made from a sample in the refer layout.

    python -m benchmarks.full_size SAMPLE_ROOT SENTENCES.json.gz [--scale 0.1]

The sample's images and masks are repeated. Sentences are drawn from a list of `{"sents": text}`, and half
get one more word, as parsing works on distinct sentences and a short list would flatter it.
"""

import argparse
import gzip
import json
import os
import pickle
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

IMAGES, REFS, SENTENCES = 20_000, 50_000, 142_000
FOLDER = "images/mscoco/images/train2014"


def write_stand_in(root, sample, texts, scale):
    rng, words = random.Random(0), " ".join(texts).split()
    instances = json.loads((sample / "refcoco/instances.json").read_bytes())
    shapes = {}
    for annotation in instances["annotations"]:
        shapes.setdefault(annotation["image_id"], []).append(annotation)
    sources = [image for image in instances["images"] if image["id"] in shapes]
    (root / FOLDER).mkdir(parents=True)
    (root / "refcoco").mkdir()
    photos = next(sample.absolute().rglob(sources[0]["file_name"])).parent
    images, annotations, refs = [], [], []
    for number in range(int(IMAGES * scale)):
        source = sources[number % len(sources)]
        (root / FOLDER / f"{number}.jpg").symlink_to(photos / source["file_name"])
        images.append(source | {"id": number, "file_name": f"{number}.jpg"})
        # The real file has about ten annotations an image, most of them with no ref.
        annotations += [
            rng.choice(shapes[source["id"]]) | {"id": 10 * number + n, "image_id": number} for n in range(10)
        ]
    for number in range(int(REFS * scale)):
        lap, image = divmod(number, len(images))
        split = "val" if image % 13 == 0 else "train"
        refs.append(
            {"ref_id": number, "ann_id": 10 * image + lap, "image_id": image, "split": split, "sentences": []}
        )
    for number in range(int(SENTENCES * scale)):
        text = rng.choice(texts) + (f" {rng.choice(words)}" if number % 2 else "")
        refs[number % len(refs)]["sentences"].append(
            {"sent_id": number, "sent": text, "raw": text, "tokens": text.split()}
        )
    (root / "refcoco/instances.json").write_text(json.dumps({"images": images, "annotations": annotations}))
    (root / "refcoco/refs(unc).p").write_bytes(pickle.dumps(refs, protocol=0))


def seconds_to_first_step(root, out):
    """The state is first saved just before the first step."""
    command = [sys.executable, "-m", "refseg_fast.train", "--model", "lscm", "--data", root, "--out", out]
    command += ["--preset", "small"]
    start = time.perf_counter()
    with subprocess.Popen(command, env=os.environ | {"REFSEG_FAST_CACHE": str(root / "cache")}) as process:
        while not (out / "last.safetensors").exists():
            if process.poll() is not None:
                sys.exit("training failed")
            time.sleep(0.05)
        seconds = time.perf_counter() - start
        status = dict(
            line.split(":")
            for line in Path(f"/proc/{process.pid}/status").read_text().splitlines()
            if "Vm" in line
        )
        process.terminate()
    return f"{seconds:.1f} s to the first step, peak memory {int(status['VmHWM'].split()[0]) / 1e6:.2f} GB"


def loading_speedup(root):
    import torch

    from benchmarks.standin import PlainDataset
    from refseg_fast.data.batches import TrainingBatches
    from refseg_fast.data.datasets import DataConfig, open_split
    from refseg_fast.data.sampling import TrainingPlan
    from refseg_fast.models import model_preset
    from refseg_fast.text.parsers import TREES
    from refseg_fast.text.tokenizer import Tokenizer
    from refseg_fast.text.vocabulary import WordVocabulary

    torch.set_num_threads(1)
    os.environ["REFSEG_FAST_CACHE"] = str(root / "cache")
    split, config = open_split(DataConfig(data=str(root)), "train", TREES), model_preset("vlt", "paper")
    vocabulary = WordVocabulary(split.words)
    ours, plain = (
        TrainingBatches(split, Tokenizer(TREES, vocabulary, config.text.max_words), config.image_size),
        PlainDataset(root, vocabulary, config.image_size),
    )
    totals = [0, 0]
    for planned in TrainingPlan(split, 56, 9, False, 0).micro_batches(range(10)):
        start = time.perf_counter()
        ours[planned]
        middle = time.perf_counter()
        torch.utils.data.default_collate([plain[random.randrange(len(plain))] for _ in range(56)])
        totals = [totals[0] + middle - start, totals[1] + time.perf_counter() - middle]
    index = len(pickle.dumps(split)) / 1e6
    return f"{560 / totals[0]:.0f} expressions/s against {560 / totals[1]:.0f}; {index:.1f} MB of index"


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("sample", type=Path)
    parser.add_argument("sentences", type=Path)
    parser.add_argument("--scale", type=float, default=1)
    arguments = parser.parse_args()
    texts = [entry["sents"] for entry in json.loads(gzip.decompress(arguments.sentences.read_bytes()))]
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        write_stand_in(root, arguments.sample, texts, arguments.scale)
        for name in ("first", "later"):
            print(f"{name} start: {seconds_to_first_step(root, root / name)}", flush=True)
        print(
            f"cache: {sum(file.stat().st_size for file in (root / 'cache').rglob('*.sqlite')) / 1e6:.0f} MB"
        )
        print(f"loading on one thread: {loading_speedup(root)}")


if __name__ == "__main__":
    main()
