"""A Gradio page for trying a model. It listens on this computer alone, and sends nothing anywhere."""

import contextlib
import html
import io
import os
import signal
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from PIL import Image

from refseg_fast.errors import InputError
from refseg_fast.extras import import_extra
from refseg_fast.inference.base_segmenter import BaseSegmenter, EncodedImage
from refseg_fast.inference.explain import draw_explanation
from refseg_fast.inference.prediction import DEFAULT_THRESHOLD
from refseg_fast.inference.segmenter import Segmenter, load
from refseg_fast.models.registry import MODELS
from refseg_fast.text.tokenizer import Phrase

HOST = "127.0.0.1"
MOST_PHRASES = 12
LARGEST_UPLOAD = "200mb"

Captioned = list[tuple[Image.Image, str]]


class Answers:
    """The page's work. It keeps the last photo encoded, so further phrases are quick."""

    def __init__(self, segmenter: BaseSegmenter) -> None:
        self.segmenter = segmenter
        self.explainer: Segmenter | None = None
        if isinstance(segmenter, Segmenter) and segmenter.model.config.model in MODELS:
            self.explainer = segmenter
        self._last: tuple[str, EncodedImage] | None = None

    def masks(self, photo: str | None, lines: str, threshold: float) -> tuple[Captioned, str]:
        """Each phrase's overlay, and notes."""
        encoded, phrases = self._read(photo, lines)
        prediction = self.segmenter.ask(encoded, phrases).with_threshold(float(threshold))
        notes = [note for phrase in phrases for note in phrase.notes]
        notes += [
            f"Nothing was found for “{phrase.text}”."
            for phrase, box in zip(phrases, prediction.boxes, strict=True)
            if not box.any()
        ]
        if prediction.scores is None:
            notes.append("This model was trained without absent phrases, so it has no scores.")
        return [(prediction.overlay(n), prediction.caption(n)) for n in range(len(phrases))], "\n".join(notes)

    def attention(self, photo: str | None, lines: str, index: int = 0) -> Image.Image | None:
        if self.explainer is None:
            return None
        (encoded, phrases), drawn = self._read(photo, lines), io.BytesIO()
        draw_explanation(drawn, self.explainer, encoded.image, phrases[min(index, len(phrases) - 1)])
        return Image.open(drawn)

    def _read(self, photo: str | None, lines: str) -> tuple[EncodedImage, list[Phrase]]:
        texts = [line for line in lines.splitlines() if line.strip()]
        if not photo:
            raise InputError("there is no photo: drop one in the box")
        if not 0 < len(texts) <= MOST_PHRASES:
            raise InputError(f"type from 1 to {MOST_PHRASES} phrases, one on each line")
        # Gradio names an upload's folder by its content.
        if self._last is None or self._last[0] != photo:
            self._last = photo, self.segmenter.encode(photo)
        return self._last[1], self.segmenter.read(texts)


def build_page(gradio: Any, answers: Answers) -> Any:
    @contextlib.contextmanager
    def showing_errors() -> Iterator[None]:
        try:
            yield
        except InputError as error:
            # Gradio shows this message as HTML.
            raise gradio.Error(html.escape(str(error)), print_exception=False) from None

    def explain_chosen(photo: str | None, lines: str, event: Any) -> Image.Image | None:
        return answers.attention(photo, lines, event.index)

    # Gradio hands the event to the parameter of this type.
    explain_chosen.__annotations__["event"] = gradio.SelectData

    with gradio.Blocks(title="refseg_fast", analytics_enabled=False) as page:
        gradio.Markdown("# Segment a photo by a phrase")
        with gradio.Row():
            with gradio.Column(scale=2):
                photo = gradio.Image(
                    label="Photo",
                    type="filepath",
                    image_mode=None,
                    sources=["upload", "clipboard"],
                    buttons=[],
                    height=360,
                )
                lines = gradio.Textbox(
                    label="Phrases, one on each line", placeholder="dog on the left", lines=3
                )
                threshold = gradio.Slider(0.05, 0.95, DEFAULT_THRESHOLD, step=0.05, label="Threshold")
                button = gradio.Button("Segment", variant="primary")
            with gradio.Column(scale=3):
                masks = gradio.Gallery(
                    label="Masks",
                    format="png",
                    object_fit="contain",
                    buttons=["download"],
                    allow_preview=False,
                    elem_id="masks",
                )
                notes = gradio.Textbox(label="Notes", interactive=False)
        attention = gradio.Image(
            label="What the model attended to. Click a mask to choose its phrase",
            format="png",
            buttons=["download"],
            visible=answers.explainer is not None,
            elem_id="attention",
        )
        # One at a time, as all share the model and the last photo.
        alone = {"concurrency_id": "model", "api_visibility": "private"}
        segment, explain = showing_errors()(answers.masks), showing_errors()(answers.attention)
        asked = gradio.on(
            [button.click, lines.submit], segment, [photo, lines, threshold], [masks, notes], **alone
        )
        asked.success(explain, [photo, lines], attention, **alone)
        threshold.release(segment, [photo, lines, threshold], [masks, notes], **alone)
        masks.select(showing_errors()(explain_chosen), [photo, lines], attention, **alone)
    return page


def serve(checkpoint: str | Path, port: int | None = None, **loading: Any) -> None:
    """Until Ctrl-C or SIGTERM. Uploaded photos lie in a private folder, which is then removed."""
    with tempfile.TemporaryDirectory(prefix="refseg_fast-demo-") as uploads:
        os.environ["GRADIO_TEMP_DIR"] = uploads
        gradio = import_extra("gradio", "demo")
        page = build_page(gradio, Answers(load(checkpoint, **loading)))
        # Fonts of the user's own computer: the default theme would fetch its own.
        theme = gradio.themes.Default(font=["system-ui", "sans-serif"], font_mono=["monospace"])
        _, address, _ = page.launch(
            server_name=HOST,
            server_port=port,
            share=False,
            ssr_mode=False,
            mcp_server=False,
            enable_monitoring=False,
            footer_links=[],
            theme=theme,
            max_file_size=LARGEST_UPLOAD,
            quiet=True,
            prevent_thread_lock=True,
        )
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        print(f"Open {address} in a browser. Ctrl-C stops it.", flush=True)
        try:
            threading.Event().wait()
        finally:
            page.close(verbose=False)
