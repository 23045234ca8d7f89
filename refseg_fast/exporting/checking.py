"""Holds an export to the model that it came from."""

import torch
from torch import Tensor

from refseg_fast.errors import InputError
from refseg_fast.inference.engines import ENGINES, installed_engines
from refseg_fast.inference.export_folder import Export
from refseg_fast.inference.exported import ExportedSegmenter
from refseg_fast.inference.logits import coarse_logits
from refseg_fast.models import Expressions, SegmentationModel
from refseg_fast.text.vocabulary import PADDING, UNKNOWN

TOLERANCE = 1e-3
"""Of the largest logit."""


def largest_difference(export: Export, model: SegmentationModel) -> float:
    """In float32, as a share of the largest logit. Above the tolerance, it raises.

    The graphs run at other sizes than they were traced with, and then as each installed engine will run them.
    """
    generator, limit = torch.Generator().manual_seed(0), export.tokenizer.max_words
    graphs = (export.image_graph, export.expression_graph)
    image_stage, expression_stage = (ENGINES["onnxruntime"].compile(g, "float32", {}) for g in graphs)
    differences = []
    for count, lengths in [(3, [min(3, limit), min(2, limit), 1, 1]), (1, [1 if limit > 2 else limit])]:
        images, expressions = _inputs(export, count, lengths, generator)
        expected = coarse_logits(model, images.permute(0, 3, 1, 2), expressions)
        text = {name: tensor.numpy() for name, tensor in expressions._asdict().items()}
        found = expression_stage(image_stage({"images": images.numpy()}) | text)["logits"]
        differences.append(_checked(torch.from_numpy(found), expected, "onnxruntime"))

    images, expressions = _inputs(export, 1, [limit, min(3, limit)], generator)
    expected = coarse_logits(model, images.permute(0, 3, 1, 2), expressions)
    for engine in installed_engines():
        segmenter = ExportedSegmenter(export, "float32", engine)
        found = segmenter.logits(images[0].numpy(), expressions.tokens.numpy(), expressions.parents.numpy())
        differences.append(_checked(torch.from_numpy(found), expected, engine))
    return max(differences)


def _inputs(
    export: Export, count: int, lengths: list[int], generator: torch.Generator
) -> tuple[Tensor, Expressions]:
    """Pictures of coloured blocks, and sentences of random words with random trees."""
    side, positions = export.image_size, torch.arange(max(lengths))
    blocks = torch.randint(256, (count, 8, 8, 3), dtype=torch.uint8, generator=generator)
    block_of = torch.arange(side) * 8 // side
    real = positions < torch.tensor(lengths)[:, None]
    words = torch.randint(UNKNOWN, len(export.tokenizer.vocabulary), real.shape, generator=generator)
    parents = (torch.rand(real.shape, generator=generator) * positions).long()
    image_index = torch.arange(len(lengths)).flip(0) % count
    expressions = Expressions(words.where(real, PADDING), parents.where(real, -1), image_index)
    return blocks[:, block_of][:, :, block_of].contiguous(), expressions


def _checked(found: Tensor, expected: Tensor, engine: str) -> float:
    difference = torch.inf
    if found.shape == expected.shape:
        difference = float((found - expected).abs().max() / expected.abs().max().clamp_min(1e-12))
    if not difference <= TOLERANCE:
        raise InputError(
            f"on {engine}, the export's logits differ from the model's by {difference:.2g} of the largest, "
            "so nothing was written: predict with the checkpoint itself"
        )
    return difference
