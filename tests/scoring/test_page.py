"""Several runs on one page."""

import base64
import io
import json
from html.parser import HTMLParser

import numpy as np
import pytest
from PIL import Image

import refseg_fast
from refseg_fast import evaluate, scoring
from refseg_fast.checkpoints import load_checkpoint
from refseg_fast.errors import InputError
from refseg_fast.pictures.overlay import OUTLINE, STRIPES, TRUE_OUTLINE
from refseg_fast.scoring.samples import Samples
from refseg_fast.training.samples import draw_samples
from tests.scenes import DrawnScene, DrawnSplit, answer, box, general_samples, phrase


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.texts, self.galleries = [], [], [], {}
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [
            value for name, value in attributes if name in ("src", "href") or name.startswith("on")
        ]
        if tag == "img":
            encoded = base64.b64decode(dict(attributes)["src"].partition(",")[2])
            self.case.append(np.asarray(Image.open(io.BytesIO(encoded))))

    def handle_data(self, text):
        if not text.strip():
            return
        self.texts.append(text)
        if self.tags[-1] == "h2":
            self.gallery = self.galleries[text] = {}
        elif self.tags[-1] == "q":
            self.case = self.gallery[text] = []


def has(picture, colour):
    return (np.abs(picture[..., :3].astype(int) - colour).max(2) < 20).sum() > 20


def nothing(image, texts):
    return np.zeros((len(texts), *image.shape[:2]), bool)


def test_the_cases_and_their_pictures(tmp_path):
    scores = scoring.compare({"mine": answer, "blank": nothing}, general_samples(), tmp_path / "page.html")
    assert scores["mine"] == refseg_fast.score(answer, general_samples())
    page = Page(tmp_path / "page.html")
    assert {title: list(cases) for title, cases in page.galleries.items()} == {
        "Where the runs differ": ["left dog", "horse", "both dogs"],
        "Worst": ["cat", "both dogs"],
        "False finds": ["horse"],
        "Best": ["left dog"],
    }
    shown = [
        [has(p, colour) for colour in (TRUE_OUTLINE, OUTLINE, STRIPES)]
        for p in page.galleries["Best"]["left dog"]
    ]
    assert shown == [[True, False, True], [False, True, True], [False, False, True]]
    assert {"0.5833", "0.6667", "0.8333", "IoU 0.50", "empty, IoU 0.00", "no target"} <= set(page.texts)
    assert "photos" not in "".join(page.texts)


def test_users_text_stays_text(tmp_path):
    marked = '"><script>alert(1)</script><img src=x onerror=y> &amp; {{ 7 * 7 }} '
    expression = phrase(marked + "id", marked + "phrase", 0, columns={marked + "column": marked + "value"})
    split = DrawnSplit(
        [DrawnScene("<b>\udcff.png", [expression], [box(0, 0, 9, 9)])], notes=[marked + "note"]
    )
    split.dataset = marked + "dataset"
    scoring.compare({marked + "run": nothing}, Samples(split), tmp_path / "page.html", by=marked + "column")
    page = Page(tmp_path / "page.html")
    assert "script" not in page.tags and page.tags.count("img") == 2
    assert all(link.startswith(("data:image/jpeg;", "#")) for link in page.links)
    for part in ("id", "phrase", "column", "value", "note", "dataset", "run"):
        assert any(marked + part in text for text in page.texts)


def test_the_command_compares_runs_and_masks_on_the_same_samples(trained, own_data, tmp_path, capsys):
    (masks := tmp_path / "perfect").mkdir()
    for sample in refseg_fast.open_dataset(own_data):
        Image.fromarray(sample.mask).save(masks / f"{sample.id}.png")
    files = ["--page", tmp_path / "page.html", "--results", tmp_path / "each.jsonl"]
    arguments = [*trained.values(), "--masks", masks, "--data", own_data, "--device", "cpu", "--json", *files]
    evaluate.main(list(map(str, arguments)))
    printed = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    runs = [str(path) for path in (*trained.values(), masks)]
    assert [scores.pop("run") for scores in printed] == runs and printed[2]["mean_iou"] == 1
    assert [printed[1]] == scoring.evaluate(trained["lscm"], data=own_data, device="cpu")
    lines = [json.loads(line) for line in (tmp_path / "each.jsonl").read_text().splitlines()]
    assert [line["run"] for line in lines] == [run for run in runs for _ in range(printed[0]["samples"])]
    page = Page(tmp_path / "page.html")
    assert {f"{scores['mean_iou']:.4f}" for scores in printed} <= set(page.texts)
    assert {len(pictures) for pictures in page.galleries["Worst"].values()} == {4}


def test_a_page_overwrites_nothing(tmp_path):
    (kept := tmp_path / "data.jsonl").write_text("mine")
    with pytest.raises(InputError, match="--page must be a new file"):
        scoring.evaluate("run", page=kept)
    with pytest.raises(InputError, match="name the same file"):
        scoring.evaluate("run", page=tmp_path / "new", results=tmp_path / "new")
    with pytest.raises(InputError, match="leave out --shuffle_sentences"):
        scoring.evaluate("run", page=tmp_path / "new", shuffle_sentences=True)
    assert kept.read_text() == "mine"


def test_the_sheet_of_a_run_shows_the_truth_beside_the_answer(trained, tmp_path):
    split = refseg_fast.open_dataset(None, split="val").split
    draw_samples(tmp_path / "samples.png", split, load_checkpoint(trained["vlt"]))
    sheet = np.asarray(Image.open(tmp_path / "samples.png"))
    assert has(sheet, OUTLINE) and has(sheet, TRUE_OUTLINE)
