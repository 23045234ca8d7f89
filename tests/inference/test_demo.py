"""The demo's page, in a real browser."""

import io
import re
import shutil
import signal
import socket
from urllib.parse import urlsplit

import numpy as np
import pytest
from PIL import Image

import refseg_fast
from refseg_fast import demo
from refseg_fast.data.shapes import ShapeScene
from refseg_fast.errors import InputError
from tests.launch import finish, start

PICTURE = ShapeScene("val", 0).image()
MARKUP = "<img src=x onerror=document.title='ran'>"


@pytest.fixture
def page():
    pytest.importorskip("gradio", reason='no Gradio: pip install ".[demo]"')
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("no browser: install Chromium")
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=chromium)
        opened = browser.new_page(viewport={"width": 1280, "height": 1200})
        opened.set_default_timeout(90_000)
        yield opened
        browser.close()


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def test_a_photo_and_phrases_give_masks_and_attention(page, trained, tmp_path, monkeypatch):
    (uploads := tmp_path / "temporary").mkdir()
    # Whatever the environment asks for, it stays private.
    for name, value in {"TMPDIR": uploads, "GRADIO_SERVER_NAME": "0.0.0.0", "GRADIO_SHARE": True}.items():
        monkeypatch.setenv(name, str(value))
    port, elsewhere = free_port(), []
    server = start("-m", "refseg_fast.demo", trained["vlt"], "--port", port, "--device", "cpu")

    def only_here(route):
        if urlsplit(route.request.url).hostname == "127.0.0.1":
            return route.continue_()
        elsewhere.append(route.request.url)
        return route.abort()

    def shown(image):
        return np.array(Image.open(io.BytesIO(page.request.get(image.get_attribute("src")).body())))

    try:
        address = re.search(r"http://\S+", server.stdout.readline())[0]
        assert address == f"http://127.0.0.1:{port}/"
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(("127.0.0.2", port))
        page.route(re.compile("^http"), only_here)
        page.goto(address)
        page.get_by_role("button", name="Segment").click()
        page.get_by_text("there is no photo").wait_for()

        Image.fromarray(PICTURE).save(tmp_path / "mon été.png")
        page.locator("input[type=file]").first.set_input_files(tmp_path / "mon été.png")
        page.get_by_label("Remove Image").wait_for()
        page.get_by_label("Phrases, one on each line").fill(f"red circle\n\n{MARKUP}")
        page.get_by_role("button", name="Segment").click()
        masks, attention = page.locator("#masks img"), page.locator("#attention img")
        first = attention.get_attribute("src")
        assert masks.count() == 2
        expected = refseg_fast.load(trained["vlt"], "cpu").predict(PICTURE, "red circle").overlay()
        assert (shown(masks.first) != np.array(expected)).mean() < 0.001
        assert shown(attention).std() > 20
        assert MARKUP in page.locator("#masks").inner_text() and page.title() == "refseg_fast"
        assert "no scores" in page.get_by_label("Notes").input_value()

        masks.nth(1).click()
        page.wait_for_function(
            "first => ![undefined, first].includes(document.querySelector('#attention img')?.src)", arg=first
        )
        assert not elsewhere
        assert any(uploads.rglob("*.png"))
    finally:
        server.send_signal(signal.SIGTERM)
        _, errors = finish(server, 130)
    assert "Traceback" not in errors
    assert not any(uploads.rglob("*.png"))


def test_a_wrong_port():
    with pytest.raises(InputError, match="from 1 to 65535"):
        demo.main(["--port", "70000"])
