"""Real browsers for the report's tests, and a running `repairgym report --watch` for them to visit."""

import re
import shutil
import signal
import subprocess
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from support import COMMAND

CHROMIUM_FLAGS = (
    "--disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-component-update"
)
PROGRAMS = {"chromium": ("chromium", "google-chrome"), "firefox": ("firefox", "firefox-esr")}
in_both_browsers = pytest.mark.parametrize("visit", list(PROGRAMS), indirect=True)
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def launch():
    """Starts each browser once, when a test first needs it."""

    @cache
    def start(name):
        if not (program := next(filter(None, map(shutil.which, PROGRAMS[name])), None)):
            pytest.skip(f"put {name} on PATH")
        # The channel makes Playwright speak WebDriver BiDi, which an ordinary Firefox understands.
        options = {"channel": "moz-firefox"} if name == "firefox" else {"args": CHROMIUM_FLAGS.split()}
        return browsers.enter_context(getattr(playwright, name).launch(executable_path=program, **options))

    with sync_playwright() as playwright, ExitStack() as browsers:
        yield start


@pytest.fixture
def visit(launch, request):
    """Opens a file or an address in a new tab.

    It fails the test if the page has an error, or if a file asks for anything but itself.
    """
    troubles = []
    with launch(getattr(request, "param", "chromium")).new_context() as context:

        def go(place: Path | str, fragment=""):
            url, page = place.as_uri() if isinstance(place, Path) else place, context.new_page()
            page.on("pageerror", lambda error: troubles.append(error))
            if url.startswith("file:"):
                page.on("console", lambda message: troubles.append(message.text))
                page.on("request", lambda asked: asked.is_navigation_request() or troubles.append(asked.url))
            page.goto(url + fragment)
            page.wait_for_selector("section")
            return page

        yield go
    assert not troubles, troubles


@contextmanager
def watching(*locations):
    """Yields the address of the page. At the end, Ctrl-C must stop the command cleanly."""
    command = [*COMMAND, "report", *map(str, locations), "--watch", "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            said = server.stderr.readline()
            address = re.search(r"http://127\.0\.0\.1:\d+/\S+/", said)
            assert address, said
            yield address[0]
            server.send_signal(signal.SIGINT)
            assert (server.wait(30), server.stderr.read()) == (0, "")
        finally:
            server.kill()
