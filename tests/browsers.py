"""Chromium, with every host but loopback blocked, on the page of an exported model."""

import os
import shutil
import threading
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
WLLAMA = os.environ.get("SPROUT_TEST_WLLAMA")
needs_wllama = pytest.mark.skipif(not WLLAMA, reason="set SPROUT_TEST_WLLAMA to an installed @wllama/wllama")
needs_chromium = pytest.mark.skipif(not CHROMIUM, reason="needs Chromium on the PATH")


class _QuietHandler(SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass


@contextmanager
def static_server(folder):
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(_QuietHandler, directory=str(folder))) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@contextmanager
def open_site(folder, width=1000, script=""):
    """Yields the page once its model has started or failed. `script` runs before the page's own."""
    from playwright.sync_api import sync_playwright

    offline = ["--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    with static_server(folder) as address, sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=offline)
        context, requests = browser.new_context(viewport={"width": width, "height": 700}), []
        context.on("request", lambda request: requests.append((request.method, request.url)))
        context.set_default_timeout(180_000)
        context.add_init_script(script)
        page = context.new_page()
        page.goto(address)
        page.locator("progress").wait_for(state="detached")
        yield page
        browser.close()
    assert requests and all(
        method == "GET" and url.removeprefix("blob:").startswith(address) and "?" not in url for method, url in requests
    )


def ask(page, *values):
    """Fill the boxes, and return the element that holds the answer."""
    for box, value in zip(page.locator("textarea").all(), values, strict=True):
        box.fill(value)
    page.locator("button").click()
    page.locator("button:enabled").wait_for()
    return page.locator("#answer")
