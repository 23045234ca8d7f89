"""Runs an ONNX graph on the CPU, with OpenVINO or ONNX Runtime."""

import importlib.util
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
import torch

from refseg_fast.errors import InputError
from refseg_fast.extras import import_extra

Arrays = dict[str, np.ndarray]
Graph = Callable[[Arrays], Arrays]
"""From inputs to outputs, by name. It ignores the inputs that it does not have.

The next call may overwrite the outputs, which are not copied, as an image's features may take 150 MB.
"""


class Engine(NamedTuple):
    compile: Callable[[bytes, str, Mapping[str, int]], Graph]
    """From a graph, a precision, and the sizes to fix its named axes to, if any."""
    precisions: tuple[str, ...]


def _with_openvino(onnx: bytes, precision: str, sizes: Mapping[str, int]) -> Graph:
    core = import_extra("openvino", "openvino").Core()
    model = core.read_model(onnx)
    shapes = {port.any_name: port.partial_shape for port in model.inputs}
    if sizes:
        model.reshape({name: _fixed_shape(name, shape, sizes) for name, shape in shapes.items()})
    settings = {
        "INFERENCE_PRECISION_HINT": {"float32": "f32", "bfloat16": "bf16"}[precision],
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
    }
    request = core.compile_model(model, "CPU", settings).create_infer_request()
    names = [port.any_name for port in model.outputs]

    def run(inputs: Arrays) -> Arrays:
        outputs = request.infer(
            {name: inputs[name] for name in shapes}, share_inputs=True, share_outputs=True
        )
        return dict(zip(names, outputs.values(), strict=True))

    return run


def _fixed_shape(name: str, shape: list, sizes: Mapping[str, int]) -> list[int]:
    """OpenVINO drops the axes' names."""
    axes = INPUT_AXES.get(name, FEATURE_AXES)
    return [sizes[axes[at]] if axis.is_dynamic else axis.get_length() for at, axis in enumerate(shape)]


def _with_onnxruntime(onnx: bytes, precision: str, sizes: Mapping[str, int]) -> Graph:
    onnxruntime = import_extra("onnxruntime", "onnxruntime")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 3
    # Each graph has threads of its own, which would otherwise spin while the next one works.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    for axis, size in sizes.items():
        options.add_free_dimension_override_by_name(axis, size)
    session = onnxruntime.InferenceSession(onnx, options, providers=["CPUExecutionProvider"])
    wanted, names = ([port.name for port in ports] for ports in (session.get_inputs(), session.get_outputs()))
    return lambda inputs: dict(zip(names, session.run(names, {n: inputs[n] for n in wanted}), strict=True))


INPUT_AXES = {"tokens": ("E", "T"), "parents": ("E", "T"), "image_index": ("E",)}
FEATURE_AXES = ("I",)
"""The leading axes that may have any size: I images, and E expressions of T words."""

# By the name of the module and of the extra, fastest first.
ENGINES = {
    "openvino": Engine(_with_openvino, ("float32", "bfloat16")),
    "onnxruntime": Engine(_with_onnxruntime, ("float32",)),
}


def installed_engines() -> list[str]:
    return [name for name in ENGINES if importlib.util.find_spec(name)]


def pick_engine(name: str = "auto") -> str:
    if name != "auto":
        if name not in ENGINES:
            raise InputError(f"unknown engine {name!r}: choose auto, {' or '.join(ENGINES)}")
        import_extra(name, name)
        return name
    if not (installed := installed_engines()):
        extras = " or ".join(f'"refseg_fast[{name}]"' for name in ENGINES)
        raise InputError(f"an exported model needs an engine: pip install {extras}")
    return installed[0]
