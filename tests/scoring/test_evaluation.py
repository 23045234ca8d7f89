"""What scoring holds at a time, and where it runs."""

import tracemalloc

import numpy as np
import pytest
from PIL import Image

from refseg_fast.checkpoints import load_checkpoint
from refseg_fast.data import shapes
from refseg_fast.data.batches import ScoringBatches
from refseg_fast.data.datasets import DataConfig, open_split
from refseg_fast.data.sampling import scoring_plan
from refseg_fast.inference import protocols
from refseg_fast.inference.logits import coarse_logits
from refseg_fast.scoring import evaluation
from tests.datasets import box, write_lines


@pytest.mark.parametrize("protocol", ["standard", "vlt", "lscm"])
def test_many_objects_on_a_large_photo_are_scored_one_mask_at_a_time(
    trained, tmp_path, monkeypatch, protocol
):
    side, objects, events = 1000, 40, []
    Image.fromarray(np.zeros((side, side, 3), np.uint8)).save(tmp_path / "photo.png")
    line = {"image": "photo.png", "split": "val"}
    lines = [line | {"text": f"circle {n}", "mask": [box(n, n, 500, 500)]} for n in range(objects)]
    split = open_split(DataConfig(data=str(write_lines(tmp_path / "data.jsonl", lines))), "val", "rules")
    checkpoint, enlarge, count = (
        load_checkpoint(trained["vlt"]),
        protocols.to_original,
        evaluation.pixel_counts,
    )
    monkeypatch.setattr(protocols, "to_original", lambda *given: events.append("made") or enlarge(*given))
    monkeypatch.setattr(evaluation, "pixel_counts", lambda *given: events.append("counted") or count(*given))
    # It sees NumPy's true masks, and the order of the events shows the same of torch's predicted ones.
    tracemalloc.start()
    results = evaluation.score_model(checkpoint, split, protocol=protocol, batch_size=1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(results) == objects
    assert events == ["made", "counted"] * objects
    assert peak < objects / 2 * side**2


def test_the_crf_on_other_threads_gives_the_same_results_in_order(trained, monkeypatch):
    monkeypatch.setitem(shapes.SCENES, "val", 7)
    checkpoint, split = load_checkpoint(trained["lscm"]), shapes.shapes_split("val")
    batches = map(ScoringBatches(split, checkpoint.tokenizer, 64).__getitem__, scoring_plan(split, 8))
    predictions = (
        (batch, coarse_logits(checkpoint.model, batch.images, batch.expressions)) for batch in batches
    )
    found = [result for results in evaluation._score_beside(predictions, "lscm") for result in results]
    assert found == evaluation.score_model(checkpoint, split, protocol="lscm", batch_size=8)
