"""Records what a release writes and computes. Run it with that release, and not this checkout, on the path:

    PYTHONPATH=RELEASE python tests/releases/record.py tests/releases/0.1.0.tar.xz

The archive holds a run folder of each model, stopped mid-schedule, and `expected.safetensors`.
"""

import contextlib
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

import safetensors
import safetensors.torch
import torch

import refseg_fast
from refseg_fast import nn, train
from refseg_fast.data import shapes

PHRASES = ["red circle", "the large square on the left", "triangle nearest the blue square"]
STOPPED_AT, RESUMED_TO = 40, 44
SHRUNK = {
    "vlt": "--vlt.channels 8 --vlt.heads 2 --vlt.feed_forward 8 --vlt.num_queries 4 --vlt.decoder_channels 4",
    "lscm": "--lscm.channels 4 --lscm.out_channels 4",
}


def modules():
    """Each drop-in module, with inputs for it."""
    maps, words, queries = torch.randn(2, 8, 4, 4), torch.randn(2, 3, 8), torch.randn(2, 5, 8)
    return {
        "DualPathFusion": (nn.DualPathFusion(8), [torch.randn(3, 2, 8, 4, 4)]),
        "LinguisticContext": (
            nn.LinguisticContext(8, 8, layers=2, normalize=True, out_channels=6),
            [maps, words, torch.tensor([[1, 1, 1], [2, 0, 2]])],
        ),
        "MaskDecoder": (nn.MaskDecoder(8, 4), [maps]),
        "MutanFusion": (nn.MutanFusion(8, 8, 6), [maps, words[:, 0]]),
        "QueryBalance": (nn.QueryBalance(8), [queries, queries.flip(1)]),
        "QueryGeneration": (nn.QueryGeneration(8, 4, 5), [maps, words]),
    }


def call(name, module, inputs):
    return module(list(inputs[0])) if name == "DualPathFusion" else module(*inputs)


def record_modules():
    torch.manual_seed(0)
    for name, (module, inputs) in modules().items():
        with torch.no_grad():
            # Away from ones and zeros, which would hide two parameters that changed places.
            for parameter in module.parameters():
                parameter += 0.2 * torch.randn_like(parameter)
            call(name, module, inputs)
            yield f"{name}.output", call(name, module.eval(), inputs)
        yield from ((f"{name}.state.{key}", value) for key, value in module.state_dict().items())
        yield from ((f"{name}.input.{number}", value) for number, value in enumerate(inputs))


def run(flags):
    train.main(f"--device cpu --precision float32 {flags}".split())


def coarsen_backbone(file):
    """With one bit a weight, the backbone takes little room in the archive."""
    with safetensors.safe_open(file, "pt") as opened:
        metadata = opened.metadata()
    tensors = {name: tensor.clone() for name, tensor in safetensors.torch.load_file(file).items()}
    for name, tensor in tensors.items():
        if name.startswith("model.backbone.network") and tensor.dim() == 4:
            tensors[name] = tensor.sign() * tensor.std()
    safetensors.torch.save_file(tensors, file, metadata)


def record_run(model, image):
    recipe = "--recipe.batch_size 16 --recipe.min_steps 80 --recipe.validations 2 --recipe.augment true"
    recipe += " --recipe.learning_rate 0.02"
    run(f"--model {model} {SHRUNK[model]} --image_size 32 --text.dimensions 4 {recipe} --out {model}-first")
    coarsen_backbone(f"{model}-first/model.safetensors")
    run(f"--init {model}-first --backbone.frozen true {recipe} --max_steps {STOPPED_AT} --out {model}")
    segmenter = refseg_fast.load(model, "cpu")
    yield f"{model}.probabilities", torch.from_numpy(segmenter.predict(image, PHRASES).probabilities)
    shutil.copytree(model, f"{model}-resumed")
    run(f"--resume --out {model}-resumed --max_steps {RESUMED_TO}")
    for key, value in safetensors.torch.load_file(f"{model}-resumed/last.safetensors").items():
        if key.startswith("model.") and not key.startswith("model.backbone"):
            yield f"{model}.resumed.{key}", value


def without_owner(member):
    member.uid, member.gid, member.uname, member.gname = 0, 0, "", ""
    return member


def main(archive):
    shapes.SCENES |= {"train": 200, "val": 4}
    image = shapes.ShapeScene("val", 0).image()[:96:3, ::3].copy()
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        expected = {"image": torch.from_numpy(image)} | dict(record_modules())
        for model in SHRUNK:
            expected |= dict(record_run(model, image))
        plain = {key: value.clone(memory_format=torch.contiguous_format) for key, value in expected.items()}
        safetensors.torch.save_file(plain, "expected.safetensors")
        files = [
            path for model in SHRUNK for path in sorted(Path(model).glob("*.*")) if path.suffix != ".png"
        ]
        with tarfile.open(archive, "w:xz") as packed:
            for path in [Path("expected.safetensors"), *files]:
                packed.add(path, filter=without_owner)


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
