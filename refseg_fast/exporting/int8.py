"""Makes an export's large layers compute in 8 bits, with ranges that are measured on training photos."""

import dataclasses
import tempfile
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from refseg_fast.data.images import place, square_image
from refseg_fast.data.records import Split
from refseg_fast.exporting.graphs import quietly
from refseg_fast.extras import import_extra
from refseg_fast.inference.engines import ENGINES, Arrays
from refseg_fast.inference.export_folder import Export

CALIBRATION_PHOTOS = 64
# Outside the image stage's convolutions, a layer with fewer weights would cost accuracy and save no time.
LEAST_WEIGHTS = 2**18
_PRODUCTS = ("Conv", "ConvTranspose", "MatMul")
_BETWEEN_CONVOLUTIONS = ("Add", "Relu", "LeakyRelu", "MaxPool")


def quantized(export: Export, train: Split, photos: int = CALIBRATION_PHOTOS) -> Export:
    chosen = np.random.default_rng(0).permutation(train.image_count)[:photos]
    examples = [_inputs(export, train, int(index)) for index in chosen]
    image_stage = ENGINES["onnxruntime"].compile(export.image_graph, "float32", {})
    return dataclasses.replace(
        export,
        image_graph=_quantized_graph(export.image_graph, iter(examples), convolutions=True),
        expression_graph=_quantized_graph(export.expression_graph, (e | image_stage(e) for e in examples)),
        int8=True,
    )


def _inputs(export: Export, split: Split, index: int) -> Arrays:
    scene = split.scene(index)
    image, sentence = scene.image(), scene.expressions[index % len(scene.expressions)].sentence
    expressions = export.tokenizer.encode([sentence], full_width=True).on_images([0])
    square = square_image(image, place(image.shape[:2], export.image_size))
    return {
        name: tensor.numpy() for name, tensor in {"images": square[None], **expressions._asdict()}.items()
    }


def _quantized_graph(graph: bytes, examples: Iterator[Arrays], convolutions: bool = False) -> bytes:
    quantization = import_extra("onnxruntime.quantization", "export")
    model = import_extra("onnx", "export").load_from_string(graph)
    nodes, inputs = _chosen_nodes(model.graph, convolutions), [port.name for port in model.graph.input]
    if not nodes:
        return graph
    feeds = ({name: example[name] for name in inputs} for example in examples)
    with tempfile.TemporaryDirectory() as folder, quietly():
        given, made = Path(folder, "float32.onnx"), Path(folder, "int8.onnx")
        given.write_bytes(graph)
        quantization.quantize_static(
            given,
            made,
            SimpleNamespace(get_next=lambda: next(feeds, None)),
            op_types_to_quantize=[*_PRODUCTS, *_BETWEEN_CONVOLUTIONS],
            nodes_to_quantize=nodes,
            per_channel=True,
            # With weights of all 8 bits, sums overflow on processors without VNNI.
            reduce_range=True,
            activation_type=quantization.QuantType.QUInt8,
            extra_options={"CalibMovingAverage": True, "CalibMovingAverageConstant": 0.05},
        )
        return made.read_bytes()


def _chosen_nodes(graph: Any, convolutions: bool) -> list[str]:
    """The large products; with `convolutions`, all of those too, and the steps from one to the next."""
    weights = {tensor.name: np.prod(tensor.dims) for tensor in graph.initializer}
    names, from_convolutions = [], set[str]()
    for node in graph.node:
        is_large = node.op_type in _PRODUCTS and weights.get(node.input[1], 0) >= LEAST_WEIGHTS
        follows = node.op_type in _BETWEEN_CONVOLUTIONS and from_convolutions.issuperset(node.input)
        if convolutions and (node.op_type == "Conv" or follows):
            from_convolutions.update(node.output)
        elif not is_large:
            continue
        names.append(node.name)
    return names
