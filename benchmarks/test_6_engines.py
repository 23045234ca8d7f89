"""One photo and phrase, from the padded square to logits, against engines on the exported reference.

The peers get the reference at this one size, with no padded words. Our export takes any.
"""

import functools

import pytest
import torch

from benchmarks import measure
from benchmarks.photos import photo
from refseg_fast.checkpoints import Checkpoint
from refseg_fast.data.shapes import shapes_split
from refseg_fast.errors import InputError
from refseg_fast.exporting.graphs import as_onnx
from refseg_fast.exporting.int8 import quantized
from refseg_fast.exporting.run import as_export
from refseg_fast.extras import import_extra
from refseg_fast.inference.exported import ExportedSegmenter
from refseg_fast.inference.logits import coarse_logits
from refseg_fast.inference.segmenter import Segmenter
from refseg_fast.models import build_model, model_preset
from refseg_fast.reference import twin
from refseg_fast.text.parsers import RULES
from refseg_fast.text.tokenizer import Tokenizer
from refseg_fast.text.vocabulary import WordVocabulary

try:
    onnxruntime, openvino = import_extra("onnxruntime", "export"), import_extra("openvino", "openvino")
    import_extra("onnxscript", "export")
except InputError as error:
    pytest.skip(str(error), allow_module_level=True)

PHRASE = "red circle on left"
MODELS = [(name, preset) for preset in ("tiny", "small", "paper") for name in ("vlt", "lscm")]
# Without bfloat16, every side's default is float32.
PRECISIONS = ("float32", "defaults") if measure.has_bfloat16(torch.device("cpu")) else ("float32",)
ROWS = [(form, precision) for form in ("exported", "in torch") for precision in PRECISIONS]
ROWS.append(("exported in int8", "defaults"))
SECTION = "Against ONNX Runtime and OpenVINO on the reference, on the CPU, one photo and phrase"


def _checkpoint(name, preset):
    torch.manual_seed(0)
    config, vocabulary = model_preset(name, preset), WordVocabulary(PHRASE.split())
    model = build_model(config, len(vocabulary)).eval()
    return Checkpoint(model, Tokenizer(RULES, vocabulary, config.text.max_words))


def _inputs(checkpoint):
    side, tokens = checkpoint.model.config.image_size, checkpoint.tokenizer(PHRASE)
    images = torch.from_numpy(photo(side, side, seed=0))[None]
    return {"images": images, "tokens": tokens.ids, "parents": tokens.parents}


@torch.no_grad()
def _graphs(checkpoint):
    """Our export, the same in int8, and the reference's graph."""
    config, reference = checkpoint.model.config, twin(checkpoint.model)
    # At the stride of the model's own grid, nothing is upsampled.
    stride = config.head.stride // (4 if config.model == "vlt" else 1)

    def logits(images, tokens, parents):
        return reference(images.permute(0, 3, 1, 2), tokens, parents, stride=stride)[:, 0]

    export = as_export(checkpoint)
    int8 = quantized(export, shapes_split("val"), photos=2)
    return export, int8, as_onnx(reference, logits, _inputs(checkpoint), ["logits"], {})


def _peers(graph, inputs):
    options, core = onnxruntime.SessionOptions(), openvino.Core()
    threads = options.intra_op_num_threads = torch.get_num_threads()
    core.set_property("CPU", {"INFERENCE_NUM_THREADS": threads})
    # Its threads would spin while the next side is timed.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
    feed = {port.name: inputs[port.name].numpy() for port in session.get_inputs()}

    def on_openvino(settings):
        request = core.compile_model(core.read_model(graph), "CPU", settings).create_infer_request()
        return lambda: request.infer(feed, share_inputs=True)[0]

    in_float32 = {
        "ONNX Runtime": lambda: session.run(None, feed)[0],
        "OpenVINO": on_openvino({"INFERENCE_PRECISION_HINT": "f32"}),
    }
    return in_float32, in_float32 | {"OpenVINO": on_openvino({})}


@pytest.fixture(scope="module", params=MODELS, ids="-".join)
def sides(request):
    name, preset = request.param
    if preset != "small" and not request.config.getoption("--compiled-models", False):
        pytest.skip("exporting is slow: pass --compiled-models")
    checkpoint = _checkpoint(name, preset)
    return name, preset, _sides(checkpoint, *_graphs(checkpoint))


def _sides(checkpoint, export, int8, reference):
    """Those of each of the rows."""
    inputs, tokenizer = _inputs(checkpoint), checkpoint.tokenizer
    in_float32, by_default = _peers(reference, inputs)
    padded = tokenizer.encode([tokenizer.read(PHRASE)[0].sentence], full_width=True)
    arrays = (inputs["images"][0].numpy(), padded.ids.numpy(), padded.parents.numpy())
    tensors = (inputs["images"].permute(0, 3, 1, 2), tokenizer(PHRASE).on_images([0]))

    def exported(export, precision):
        return {"ours": functools.partial(ExportedSegmenter(export, precision).logits, *arrays)}

    def in_torch(precision):
        segmenter = Segmenter(checkpoint, torch.device("cpu"), precision)
        return {"ours": lambda: coarse_logits(segmenter.model, *tensors, precision=segmenter.precision)}

    return {
        ("exported", "float32"): exported(export, "float32") | in_float32,
        ("exported", "defaults"): exported(export, "auto") | by_default,
        ("exported in int8", "defaults"): exported(int8, "auto") | by_default,
        ("in torch", "float32"): in_torch("float32") | in_float32,
        ("in torch", "defaults"): in_torch("auto") | by_default,
    }


@pytest.mark.parametrize(("form", "precision"), ROWS)
def test_one_photo(compare, sides, form, precision):
    name, preset, rows = sides
    timed = rows[form, precision]
    expected = torch.as_tensor(timed["ONNX Runtime"]())
    for side in timed.values():
        # The weights are random, so int8's accuracy is the export command's to measure.
        if side is not timed["ours"] or "int8" not in form:
            dtype = torch.float32 if precision == "float32" else torch.bfloat16
            measure.assert_agree([torch.as_tensor(side())], [expected], dtype)
    assert timed["ours"]().shape == expected.shape
    target = {"exported": 1.2 if preset == "paper" else 1, "exported in int8": 1.6}.get(form)
    work = f"{name.upper()} {preset}, {form}, {precision}"
    compare(SECTION, work, timed, rounds=7 if preset == "paper" else 25, target=target)
