"""A model's two stages as ONNX graphs, for any number of images, expressions and words."""

import contextlib
import logging
import tempfile
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from refseg_fast._torch_private import flatten_tree, unflatten_tree
from refseg_fast.errors import InputError
from refseg_fast.extras import import_extra
from refseg_fast.inference.engines import FEATURE_AXES, INPUT_AXES
from refseg_fast.models import Expressions, SegmentationModel
from refseg_fast.text.vocabulary import UNKNOWN

OPSET = 20
# One ONNX file holds no more.
MOST_BYTES = 2 * 10**9


class _Stage(nn.Module):
    def __init__(self, model: nn.Module, function: Callable[..., Any]) -> None:
        super().__init__()
        self.model, self.function = model, function

    def forward(self, *inputs: Tensor) -> Any:
        return self.function(*inputs)


@torch.no_grad()
def stage_graphs(model: SegmentationModel) -> tuple[bytes, bytes]:
    """From `images` to `features_N`; and from those, `tokens`, `parents` and `image_index` to `logits`."""
    if sum(tensor.nbytes for tensor in model.state_dict().values()) > MOST_BYTES:
        raise InputError(f"the weights take more than {MOST_BYTES // 10**9} GB: export a smaller model")
    side, max_words = model.config.image_size, model.config.text.max_words
    # The tracer takes a size of 1 for a constant.
    images, tokens = (
        torch.zeros(2, side, side, 3, dtype=torch.uint8),
        torch.full((3, min(5, max_words)), UNKNOWN),
    )

    def features_of(images: Tensor) -> tuple[list[Any], Any]:
        return flatten_tree(model.image_stage(model.backbone(images.permute(0, 3, 1, 2))))

    leaves, structure = features_of(images)
    if not all(isinstance(leaf, Tensor | int | float | None) for leaf in leaves):
        raise InputError("to be exported, image_stage must return tensors, in tuples, lists or dicts")

    def image_stage(images: Tensor) -> list[Tensor]:
        return [leaf for leaf in features_of(images)[0] if isinstance(leaf, Tensor)]

    def expression_stage(tokens: Tensor, parents: Tensor, image_index: Tensor, *tensors: Tensor) -> Tensor:
        given = iter(tensors)
        features = unflatten_tree([next(given) if isinstance(x, Tensor) else x for x in leaves], structure)
        expressions = Expressions(tokens, parents, image_index)
        return model.expression_stage(features, model.text(tokens), expressions).mask[:, 0]

    features = {f"features_{n}": x.contiguous() for n, x in enumerate(image_stage(images))}
    text = {"tokens": tokens, "parents": torch.zeros_like(tokens), "image_index": torch.tensor([0, 1, 1])}
    axes = {"I": torch.export.Dim("I"), "E": torch.export.Dim("E")}
    if max_words > 2:
        axes["T"] = torch.export.Dim("T", max=max_words)
    return (
        as_onnx(model, image_stage, {"images": images}, list(features), axes),
        as_onnx(model, expression_stage, text | features, ["logits"], axes),
    )


def as_onnx(
    model: nn.Module,
    function: Callable[..., Any],
    inputs: dict[str, Tensor],
    outputs: Sequence[str],
    axes: dict[str, Any],
) -> bytes:
    """`function` runs a part of `model`. The `axes` may have any size, and the others have the inputs'."""
    optimizer = import_extra("onnxscript.optimizer", "export")
    shapes = tuple(
        {at: axes[axis] for at, axis in enumerate(INPUT_AXES.get(name, FEATURE_AXES)) if axis in axes}
        for name in inputs
    )
    try:
        with quietly():
            program: Any = torch.onnx.export(
                _Stage(model, function).eval(),
                tuple(inputs.values()),
                input_names=list(inputs),
                output_names=outputs,
                dynamic_shapes=(shapes,),
                opset_version=OPSET,
                optimize=False,
                verbose=False,
            )
            # The exporter's own optimiser takes far longer, and leaves large weights unfolded.
            optimizer.fold_constants(program.model)
            optimizer.remove_unused_nodes(program.model)
    except torch.onnx.OnnxExporterError as error:
        cause = " ".join(str(error.__cause__ or error).split())[:300]
        raise InputError(
            f"torch cannot export {type(model).__name__} to ONNX ({cause}): "
            "rewrite that step, or predict with the checkpoint itself"
        ) from error
    return _tidied(_folded(program.model_proto.SerializeToString()))


def _folded(graph: bytes) -> bytes:
    """With batch norms and all other work on weights alone done once, in ONNX's standard operators."""
    onnxruntime = import_extra("onnxruntime", "export")
    with tempfile.TemporaryDirectory() as folder:
        options, file = onnxruntime.SessionOptions(), Path(folder, "folded.onnx")
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
        options.optimized_model_filepath, options.log_severity_level = str(file), 3
        onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
        return file.read_bytes()


def _tidied(graph: bytes) -> bytes:
    """Without unused operator sets, and without the tracer's notes, which hold paths of this machine."""
    model = import_extra("onnx", "export").load_from_string(graph)
    domains = {node.domain for node in model.graph.node}
    for unused in [opset for opset in model.opset_import if opset.domain not in domains]:
        model.opset_import.remove(unused)
    del model.graph.value_info[:]
    for part in (model, model.graph, *model.graph.node, *model.graph.input, *model.graph.output):
        del part.metadata_props[:]
    return model.SerializeToString()


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """The exporter and the quantiser warn of much that a user can do nothing about."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)
