"""`refseg_fast.open_dataset` and `refseg_fast.score`."""

import dataclasses
import json
import warnings

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader, Subset

import refseg_fast
from refseg_fast import scoring
from refseg_fast.errors import InputError
from refseg_fast.inference.segmenter import PhraseWarning
from refseg_fast.scoring.samples import Samples
from tests.launch import finish, torchrun
from tests.scenes import DrawnScene, DrawnSplit, answer, box, general_samples, phrase

PROTOCOLS = ["standard", "vlt", "lscm"]


@pytest.fixture(scope="module")
def samples(own_data):
    return refseg_fast.open_dataset(own_data)


def figures(scores):
    return [scores["mean_iou"], scores["overall_iou"], *scores["precision"].values(), scores["samples"]]


def test_samples_are_a_sequence(samples, own_data):
    parts = [refseg_fast.open_dataset(own_data, split=name) for name in ("train", "val")]
    ids = [sample.id for sample in samples]
    assert sorted(ids) == sorted(sample.id for part in parts for sample in part)
    assert [samples[n].id for n in range(-len(samples), len(samples))] == ids * 2
    assert [sample.id for sample in samples[7:2:-2]] == ids[7:2:-2]
    sample = samples[np.int64(3)]
    assert (sample.image.dtype, sample.mask.dtype, sample.ignore) == (np.uint8, bool, None)
    assert sample.image.shape == (*sample.mask.shape, 3) and sample.mask.any()
    with pytest.raises(IndexError):
        samples[len(samples)]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_data_loader_takes_photos_of_any_sizes(workers):
    samples = general_samples()
    (batch,) = DataLoader(samples, batch_size=len(samples), num_workers=workers)
    assert len({image.shape for image in batch.image}) == 2
    for sample, (id, text, image, mask, ignore) in zip(samples, zip(*batch, strict=True), strict=True):
        assert (id, text) == (sample.id, sample.text)
        assert np.array_equal(image, sample.image) and np.array_equal(mask, sample.mask)
        assert ignore is None if sample.ignore is None else np.array_equal(ignore, sample.ignore)
    assert sum(ignore is not None for ignore in batch.ignore) == 2
    singles = DataLoader(samples, batch_size=None, num_workers=workers)
    assert [sample.mask.sum() for sample in singles] == [sample.mask.sum() for sample in samples]


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_no_target_and_ignored_pixels_by_hand(protocol):
    scores = refseg_fast.score(answer, general_samples(), protocol=protocol, by="light", per_expression=True)
    counts = [(r["intersection"], r["union"], r["predicted"]) for r in scores["results"]]
    assert counts == [(80, 80, 80), (100, 200, 100), (0, 0, 0), (0, 30, 30), (0, 50, 0), (0, 0, 0)]
    assert (scores["mean_iou"], scores["overall_iou"]) == (3.5 / 6, 180 / 360)
    assert (scores["no_target_accuracy"], scores["target_accuracy"], scores["no_target_samples"]) == (
        2 / 3,
        2 / 3,
        3,
    )
    assert scores["precision"]["0.5"] == (2 / 3 if protocol == "lscm" else 1 / 3)
    by_category = {
        name: (g["samples"], g["mean_iou"], g["overall_iou"]) for name, g in scores["by"]["category"].items()
    }
    assert by_category == {"dog": (3, 2.5 / 3, 180 / 280), "cat": (2, 0.5, 0), "(none)": (1, 0, 0)}
    assert scores["by"]["light"]["dark"] == {
        "mean_iou": 0.5,
        "overall_iou": 0,
        "samples": 2,
        "no_target_samples": 1,
        "no_target_accuracy": 1,
        "target_accuracy": 0,
    }


def test_scores_of_no_samples_are_null():
    scores = refseg_fast.score(answer, [sample for sample in general_samples() if sample.no_target])
    assert scores["target_accuracy"] is None and set(scores["precision"].values()) == {None}
    assert "NaN" not in json.dumps(scores)


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_model_is_not_judged_on_ignored_pixels(trained, protocol):
    segmenter, shape = refseg_fast.load(trained["vlt"], "cpu"), refseg_fast.open_dataset(None, split="val")[0]
    scene = DrawnScene("a", [phrase("0", shape.text, 0)], [shape.mask.astype(np.uint8)])
    scene.image = lambda: shape.image

    def counts():
        scores = refseg_fast.score(
            segmenter, Samples(DrawnSplit([scene])), protocol=protocol, per_expression=True
        )
        return np.array([scores["results"][0][key] for key in ("intersection", "union", "predicted")])

    whole, parts = counts(), []
    for parity in (0, 1):
        scene.ignored[0] = (np.indices(shape.mask.shape).sum(0) % 2 == parity).astype(np.uint8)
        parts.append(counts())
    assert np.array_equal(sum(parts), whole) and all(0 < part[1] < whole[1] for part in parts)


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_the_command_a_segmenter_and_its_predict_agree(trained, own_data, protocol):
    segmenter, train = (
        refseg_fast.load(trained["lscm"], "cpu"),
        refseg_fast.open_dataset(own_data, split="train"),
    )
    scores = refseg_fast.score(segmenter, train, protocol=protocol)
    assert [scores] == scoring.evaluate(
        trained["lscm"], data=own_data, split="train", protocol=protocol, device="cpu"
    )
    with warnings.catch_warnings(action="error", category=PhraseWarning):
        by_photo = refseg_fast.score(segmenter.predict, train, protocol=protocol)
    assert figures(by_photo) == pytest.approx(figures(scores), abs=1e-4) and scores["mean_iou"] > 0.05


def test_shuffled_sentences_are_the_same_for_a_function(trained, samples):
    segmenter = refseg_fast.load(trained["vlt"], "cpu")
    shuffled, by_photo, plain = (
        refseg_fast.score(predict, samples, shuffle_sentences=shuffle)["mean_iou"]
        for predict, shuffle in [(segmenter, True), (segmenter.predict, True), (segmenter, False)]
    )
    assert by_photo == pytest.approx(shuffled, abs=1e-5) != plain


def test_a_model_gets_the_trees_of_its_own_parser(trained, samples, tree_parser):
    segmenter, found = refseg_fast.load(trained["lscm"], "cpu"), []
    segmenter.tokenizer = dataclasses.replace(segmenter.tokenizer, parser=tree_parser)
    run = segmenter.model.coarse_logits
    segmenter.model.coarse_logits = lambda images, e: found.append(e.parents) or run(images, e)
    text = "the man who holds a red circle"
    refseg_fast.score(
        segmenter, Samples(DrawnSplit([DrawnScene("a", [phrase("0", text, 0)], [box(0, 0, 9, 9)])]))
    )
    assert (
        found[0].tolist()
        == segmenter.tokenizer(text).parents.tolist()
        != [phrase("", text, 0).sentence.parents]
    )


def test_chosen_samples_keep_their_order_and_share_their_photos():
    samples, calls = general_samples(), []
    each = refseg_fast.score(answer, samples, per_expression=True)["results"]
    order = [5, 0, 4, 3, 0]
    chosen = refseg_fast.score(
        lambda *given: calls.append(given[1]) or answer(*given), Subset(samples, order), per_expression=True
    )
    assert chosen["results"] == [each[n] for n in order] and len(calls) == 2
    assert chosen["split"] == "chosen from val"
    assert refseg_fast.score(answer, ConcatDataset([samples, samples]))["samples"] == 12


@pytest.mark.parametrize(
    "form",
    [
        lambda masks: list(masks),
        lambda masks: masks.astype(np.uint8) * 255,
        lambda masks: masks.astype(np.int64),
        lambda masks: torch.from_numpy(masks),
        lambda masks: (torch.from_numpy(masks) * 0.6 + 0.2).bfloat16().requires_grad_(),
        lambda masks: masks[:, ::-1].copy()[:, ::-1],
    ],
)
def test_forms_of_masks(form):
    samples = general_samples()
    assert refseg_fast.score(lambda *given: form(answer(*given)), samples) == refseg_fast.score(
        answer, samples
    )


def test_probabilities_go_through_the_protocol():
    truth = box(0, 0, 320, 160, (320, 320))
    samples = Samples(DrawnSplit([DrawnScene("a", [phrase("0", "half", 0)], [truth])]))
    probabilities = np.where(truth, 0.9, 0.4)
    probabilities[100, 300] = 0.6
    unions = [
        refseg_fast.score(lambda *_: [probabilities], samples, protocol=p, per_expression=True)["results"][0][
            "union"
        ]
        for p in PROTOCOLS
    ]
    assert unions == [320 * 160 + 1, 320 * 320, 320 * 160]


@pytest.mark.parametrize(
    ("predict", "options", "message"),
    [
        (lambda *given: answer(*given)[0], {}, r"the shape \[32, 48\]: it must return \[4, 32, 48\]"),
        (lambda *given: list(answer(*given))[1:], {}, "returned 3 with the shapes"),
        (lambda *given: None, {}, "returned a NoneType"),
        (lambda *given: answer(*given) * 8.0 - 4, {}, "from -4.0 to 4.0: .* the sigmoid of logits"),
        (lambda *given: answer(*given) * np.nan, {}, "from nan to nan"),
        (lambda *given: answer(*given) * 3, {}, "from 0 to 3"),
        ("runs/vlt", {}, "a str cannot be scored"),
        (answer, {"by": "colour"}, "no column 'colour': choose from category, light"),
        (answer, {"precision": "bfloat16"}, "does nothing to a function"),
        (answer, {"protocol": "crf"}, "protocol must be"),
    ],
)
def test_mistakes(predict, options, message):
    with pytest.raises(InputError, match=message):
        refseg_fast.score(predict, general_samples(), **options)


@pytest.mark.parametrize(
    ("given", "message"), [([], "no samples"), ("data.jsonl", "what refseg_fast.open_dataset")]
)
def test_what_is_not_samples(given, message):
    with pytest.raises(InputError, match=message):
        refseg_fast.score(answer, given)


SHARED = """
import json, sys, torch.distributed as dist, refseg_fast
from tests.scenes import answer, general_samples
dist.init_process_group("gloo")
options, calls = {"by": "light", "per_expression": True}, []
segmenter, counted = refseg_fast.load(sys.argv[1], "cpu"), lambda *given: calls.append(1) or answer(*given)
together = [
    refseg_fast.score(predict, general_samples(), batch_size=4, across_processes=True, **options)
    for predict in (counted, segmenter)
]
assert len(calls) == 1
if dist.get_rank() == 0:
    # As from a training loop of one's own: the other process does not take part.
    alone = [refseg_fast.score(p, general_samples(), batch_size=4, **options) for p in (answer, segmenter)]
    print(json.dumps([together, alone]))
dist.barrier()
dist.destroy_process_group()
"""


def test_processes_share_the_work_only_when_asked(trained, tmp_path):
    (tmp_path / "shared.py").write_text(SHARED)
    together, alone = json.loads(finish(torchrun(2, tmp_path / "shared.py", trained["vlt"]))[0])
    assert together == alone and together[1]["no_target_samples"] == 3
