import collections
import copy
import dataclasses
import importlib.util
import json
import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import refseg_fast
from examples.own_model import PixelMatch
from refseg_fast import devices, evaluate, nn, predict
from refseg_fast.checkpoints import Checkpoint, load_checkpoint, save_checkpoint
from refseg_fast.commands.export import main
from refseg_fast.data import shapes
from refseg_fast.data.datasets import DataConfig
from refseg_fast.data.images import place
from refseg_fast.errors import InputError
from refseg_fast.exporting import run
from refseg_fast.extras import NO_TELEMETRY, import_extra
from refseg_fast.inference import export_folder
from refseg_fast.inference.engines import ENGINES
from refseg_fast.inference.exported import ExportedPrediction
from refseg_fast.inference.protocols import original_logits
from refseg_fast.models import build_model, model_preset
from tests.launch import finish, start

PHOTO = shapes.ShapeScene("val", 0).image()[:100]
TEXTS = ["circle", "the large square on the left", "red " * 30 + "circle", "blue zebra"]
EXAMPLE = Path(__file__).parents[2] / "examples" / "run_exported.py"

pytestmark = pytest.mark.filterwarnings("ignore::refseg_fast.inference.segmenter.PhraseWarning")


@pytest.fixture(params=ENGINES)
def engine(request):
    if not importlib.util.find_spec(request.param):
        pytest.skip(f'pip install "refseg_fast[{request.param}]"')
    return request.param


@pytest.fixture
def few_scenes(monkeypatch):
    monkeypatch.setitem(shapes.SCENES, "val", 10)


@pytest.mark.parametrize("name", ["vlt", "lscm"])
def test_an_export_predicts_as_its_checkpoint(trained, exported, name, engine):
    expected = refseg_fast.load(trained[name], "cpu", precision="float32").predict(PHOTO, TEXTS)
    segmenter = refseg_fast.load(exported[name], precision="float32", engine=engine)
    found = segmenter.predict(PHOTO, TEXTS)
    assert np.abs(expected.probabilities[0] - expected.probabilities[1]).max() > 0.01
    np.testing.assert_allclose(found.probabilities, expected.probabilities, atol=1e-4)
    assert found.phrases == expected.phrases


@pytest.mark.parametrize("size", [(480, 640), (333, 100), (20, 31), (1, 900)])
def test_an_exports_masks_are_those_that_are_scored(size):
    coarse, placement = torch.randn(1, 16, 16, generator=torch.Generator().manual_seed(0)), place(size, 64)
    logits = original_logits(coarse[0], placement).numpy()
    mask, clear = ExportedPrediction([], coarse, placement, np.zeros(0)).mask(0), np.abs(logits) > 1e-4
    assert np.array_equal(mask[clear], logits[clear] > 0) and 0 < mask.mean() < 1


def test_threads_and_copies_get_their_own_results(exported, engine):
    segmenter = refseg_fast.load(exported["vlt"], engine=engine)
    photos = [shapes.ShapeScene("val", number).image() for number in range(6)]
    expected = [segmenter.predict(photo, "circle").coarse for photo in photos]
    with ThreadPoolExecutor(3) as pool:
        found = list(pool.map(lambda photo: segmenter.predict(photo, "circle").coarse, photos))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert torch.equal(copy.deepcopy(segmenter).predict(photos[0], "circle").coarse, expected[0])
    assert not torch.equal(expected[0], expected[1])


def test_the_default_is_the_fastest_engine_and_precision(exported, monkeypatch):
    if not importlib.util.find_spec("openvino"):
        pytest.skip('pip install "refseg_fast[openvino]"')
    monkeypatch.setattr(devices, "fastest_precision", lambda device: "bfloat16")
    segmenter = refseg_fast.load(exported["vlt"])
    assert (segmenter.engine, segmenter.precision) == ("openvino", "bfloat16")
    assert refseg_fast.load(exported["vlt"], engine="onnxruntime").precision == "float32"


def test_scores_are_the_checkpoints_in_float32(trained, exported, few_scenes, capsys):
    evaluate.main([str(exported["vlt"]), str(trained["vlt"]), "--json"])
    ours, original = map(json.loads, capsys.readouterr().out.splitlines())
    assert ours["mean_iou"] == pytest.approx(original["mean_iou"], abs=2e-5) and ours["mean_iou"] > 0
    assert ours["dtype"] == "float32"
    samples = refseg_fast.open_dataset(None, split="val")
    assert refseg_fast.score(refseg_fast.load(exported["vlt"]), samples)["mean_iou"] == ours["mean_iou"]


def test_the_predict_command_takes_an_export(exported, tmp_path, capsys):
    Image.fromarray(PHOTO).save(tmp_path / "photo.png")
    arguments = [str(exported["vlt"]), str(tmp_path / "photo.png"), "circle", "--out", str(tmp_path / "out")]
    assert predict.main(arguments) == 0
    expected = refseg_fast.load(exported["vlt"]).predict(PHOTO, "circle").masks[0]
    assert np.array_equal(np.array(Image.open(capsys.readouterr().out.strip())), expected * 255)
    with pytest.raises(InputError, match="no attention maps"):
        predict.main([*arguments, "--explain"])


def test_the_example_needs_neither_torch_nor_this_package(exported, tmp_path):
    Image.fromarray(PHOTO).save(tmp_path / "photo.png")
    code = "import runpy, sys; sys.modules.update(torch=None, refseg_fast=None); sys.argv.pop(0); "
    code += "runpy.run_path(sys.argv[0], run_name='__main__')"
    finish(start("-c", code, EXAMPLE, exported["vlt"], "photo.png", "Red  circle.", "mask.png", cwd=tmp_path))
    expected = refseg_fast.load(exported["vlt"], precision="float32").predict(PHOTO, "red circle").masks[0]
    found = np.array(Image.open(tmp_path / "mask.png")) > 0
    assert (found & expected).sum() > 0.98 * (found | expected).sum()


def test_the_example_reads_trees_as_the_package_does(exported, tree_parser, tmp_path):
    from examples.run_exported import segment

    stored = export_folder.load_export(exported["lscm"])
    stored.tokenizer = dataclasses.replace(stored.tokenizer, parser=tree_parser)
    export_folder.save_export(tmp_path / "spacy", stored)
    segmenter = refseg_fast.load(tmp_path / "spacy", precision="float32")
    # At the model's own size, no rounding of a resize comes between the two.
    photo = Image.fromarray(PHOTO).resize((stored.image_size,) * 2)
    for text in TEXTS[1:3]:
        assert np.array_equal(
            segment(tmp_path / "spacy", photo, text), segmenter.predict(photo, text).masks[0]
        )


def test_int8_is_calibrated_on_train_and_scored_on_val(
    trained, without_tracing, few_scenes, tmp_path, monkeypatch, capsys
):
    seen, quantized = [], run.quantized
    monkeypatch.setattr(run, "quantized", lambda e, split: seen.append(split.name) or quantized(e, split))
    main([str(trained["vlt"]), "--out", str(tmp_path / "int8"), "--int8"])
    samples, segmenter = refseg_fast.open_dataset(None, split="val"), refseg_fast.load(tmp_path / "int8")
    before = refseg_fast.score(refseg_fast.load(trained["vlt"], "cpu"), samples)["mean_iou"]
    after = refseg_fast.score(segmenter.predict, samples)["mean_iou"]
    assert f"Mean IoU: {before:.4f} before, {after:.4f} in int8" in capsys.readouterr().out
    assert seen == ["train"] and 0 < abs(before - after) < 0.01
    graph = import_extra("onnx", "export").load_from_string(segmenter.checkpoint.image_graph).graph
    counts = collections.Counter(node.op_type for node in graph.node)
    assert counts["QuantizeLinear"] >= counts["Conv"] > 0 and not counts["BatchNormalization"]


def test_int8_keeps_its_calibration_apart_in_a_file_without_splits(trained, own_data):
    checkpoint = load_checkpoint(trained["vlt"])
    splits = run._train_and_val(DataConfig(data=own_data), run.Int8Config(), checkpoint, {})
    train, val = (set(samples.split.pixel_keys.tolist()) for samples in splits)
    assert train and val and not train & val


def test_int8_that_loses_too_much_is_not_written(export, trained, without_tracing, tmp_path, monkeypatch):
    scores = iter([0.5, 0.48])
    monkeypatch.setattr(run, "quantized", lambda export, split: export)
    monkeypatch.setattr(run, "score", lambda *_: {"mean_iou": next(scores)})
    with pytest.raises(InputError, match=r"from 0\.5000 to 0\.4800"):
        export(trained["vlt"], tmp_path / "out", int8=True)
    assert not any(tmp_path.iterdir())


def test_graphs_that_differ_from_the_model_are_not_written(export, trained, without_tracing, tmp_path):
    checkpoint = load_checkpoint(trained["vlt"])
    checkpoint.model.mask_decoder.third.conv.weight.data *= 1.02
    save_checkpoint(tmp_path / "other.safetensors", checkpoint)
    with pytest.raises(InputError, match="differ from the model's"):
        export(tmp_path / "other.safetensors", tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_model_of_ones_own_runs_without_its_class(export, trained, tmp_path):
    tokenizer = load_checkpoint(trained["vlt"]).tokenizer
    torch.manual_seed(0)
    model = build_model(model_preset(PixelMatch, "tiny"), len(tokenizer.vocabulary))
    save_checkpoint(tmp_path / "own.safetensors", Checkpoint(model, tokenizer))
    export(tmp_path / "own.safetensors", tmp_path / "out", model=PixelMatch)
    expected = refseg_fast.load(tmp_path / "own.safetensors", "cpu", model=PixelMatch).predict(PHOTO, TEXTS)
    found = refseg_fast.load(tmp_path / "out").predict(PHOTO, TEXTS)
    torch.testing.assert_close(found.coarse, expected.coarse)


def test_our_modules_go_through_torchs_own_onnx_export(export):
    class Own(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.context, self.decoder = nn.LinguisticContext(8, 8, 0.1, 1, True, 6), nn.MaskDecoder(6, 4)

        def forward(self, pixels, words, parents):
            return self.decoder(self.context(pixels, words, parents, word_mask=parents >= 0))

    def inputs(batch, length):
        parents = torch.randint(-1, length, (batch, length))
        return torch.randn(batch, 8, 3, 4), torch.randn(batch, length, 8), parents

    torch.manual_seed(0)
    model, free = Own().eval().requires_grad_(False), torch.export.Dim.DYNAMIC
    sizes = ({0: free}, {0: free, 1: free}, {0: free, 1: free})
    program = torch.onnx.export(model, inputs(2, 5), dynamic_shapes=sizes, verbose=False)
    other = inputs(3, 9)
    torch.testing.assert_close(program(*other)[0], model(*other), rtol=1e-4, atol=1e-6)


def test_nothing_is_overwritten_or_left_half_written(exported, trained, export, tmp_path, monkeypatch):
    stored = export_folder.load_export(exported["vlt"])
    (tmp_path / "mine.txt").write_text("mine")
    for out in (tmp_path, tmp_path / "mine.txt", tmp_path / "mine.txt" / "below", exported["vlt"]):
        with pytest.raises(InputError, match="give --out"):
            export(trained["vlt"], out)

    write = export_folder.write_atomically

    def until_full(path, content):
        if path.name == "export.json":
            raise OSError("No space left on device")
        write(path, content)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(export_folder, "write_atomically", until_full)
        export_folder.save_export(tmp_path / "out", stored)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("mine.txt", "mine")]
    (tmp_path / "empty").mkdir()
    export_folder.save_export(tmp_path / "empty", stored)
    assert export_folder.load_export(tmp_path / "empty" / "image.onnx").digest() == stored.digest()


def test_an_export_holds_no_path_of_this_machine(exported):
    for file in exported["lscm"].iterdir():
        for folder in (Path(refseg_fast.__file__).parent, Path(torch.__file__).parent):
            assert os.fsencode(folder) not in file.read_bytes()


def described(**changes):
    def change(folder):
        file = folder / "export.json"
        file.write_text(json.dumps(json.loads(file.read_text()) | changes))

    return change


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (described(format=2), "upgrade refseg_fast"),
        (described(vocabulary=None), "has no vocabulary"),
        (described(image_size=32), "export.json is damaged"),
        (described(vocabulary=["red"]), "export.json is damaged"),
        (lambda folder: (folder / "export.json").write_text("[]"), "not from refseg_fast"),
        (lambda folder: (folder / "export.json").unlink(), "export.json is missing"),
        (lambda folder: (folder / "image.onnx").unlink(), "image.onnx is missing"),
        (lambda folder: os.truncate(folder / "expression.onnx", 900), "expression.onnx is damaged"),
    ],
)
def test_a_damaged_folder_is_explained(exported, tmp_path, spoil, message):
    spoil(shutil.copytree(exported["vlt"], tmp_path / "copy"))
    with pytest.raises(InputError, match=message):
        refseg_fast.load(tmp_path / "copy")


def test_wrong_options_are_explained(export, trained, exported, tmp_path):
    folder, checkpoint, out = exported["vlt"], trained["vlt"], tmp_path / "out"
    for call, message in [
        (lambda: export(checkpoint, out, data="photos"), "--data does nothing without --int8"),
        (lambda: export(checkpoint, out, int8=True, val_split="train"), "calibrated and scored on train"),
        (lambda: export(folder, out), "an export already"),
        (lambda: refseg_fast.load(folder, "cuda"), "runs on the CPU"),
        (lambda: refseg_fast.load(folder, model=PixelMatch), "needs no class"),
        (lambda: refseg_fast.load(folder, engine="tensorrt"), "unknown engine"),
        (lambda: refseg_fast.load(folder, engine="onnxruntime", precision="bfloat16"), "choose float32"),
        (lambda: refseg_fast.load(checkpoint, engine="openvino"), "is for exported folders"),
    ]:
        with pytest.raises(InputError, match=message):
            call()


def test_a_missing_library_names_its_extra(export, trained, exported, tmp_path, monkeypatch):
    for module in ("onnxruntime", "openvino"):
        monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(InputError, match=r"refseg_fast\[export\]"):
        export(trained["vlt"], tmp_path / "out")
    with pytest.raises(InputError, match=r"refseg_fast\[openvino\].* or .*refseg_fast\[onnxruntime\]"):
        refseg_fast.load(exported["vlt"])


def test_telemetry_is_off_before_an_import(tmp_path, monkeypatch):
    (tmp_path / "some_engine.py").write_text("import os; SEEN = dict(os.environ)")
    monkeypatch.syspath_prepend(tmp_path)
    for name in NO_TELEMETRY:
        monkeypatch.delenv(name, raising=False)
    seen = import_extra("some_engine", "export").SEEN
    assert seen["ORT_DISABLE_TELEMETRY"] == seen["OPENVINO_TELEMETRY_OPTOUT"] == "1"


def test_the_installed_openvino_heeds_that(exported):
    if not importlib.util.find_spec("openvino"):
        pytest.skip('pip install "refseg_fast[openvino]"')
    refseg_fast.load(exported["vlt"], engine="openvino")
    telemetry = sys.modules["openvino_telemetry"].Telemetry()
    assert telemetry.opted_out_by_env() and not telemetry.consent
