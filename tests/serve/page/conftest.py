"""One browser and one server for all of the page's tests. Each test has a browser profile of its own."""

import os
import shutil

import pytest
from echo_server import serve
from page_actions import open_page
from playwright.sync_api import expect, sync_playwright

expect.set_options(timeout=20_000)


@pytest.fixture(scope="package")
def browser():
    path = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if not path and not os.environ.get("CI"):
        pytest.skip("needs chromium on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture(scope="package")
def server():
    with serve(with_block=True) as running:
        yield running


@pytest.fixture
def profile(browser):
    """A test fails if a page throws an error, or asks for anything from elsewhere. Replies are not slowed down."""
    errors = []
    urls = []
    with browser.new_context(reduced_motion="reduce", permissions=["clipboard-read"]) as context:
        context.on("weberror", lambda event: errors.append(event.error))
        context.on("request", lambda request: urls.append(request.url))
        yield context
        assert errors == []
        assert [url for url in urls if not url.startswith("http://127.0.0.1:")] == []


@pytest.fixture
def pair(profile, server):
    """The page as it opens, with the models `diffusion` and `ar` side by side."""
    return open_page(profile, server.address)


@pytest.fixture
def page(pair):
    """The page with `diffusion` alone."""
    pair.select_option("#versus", "")
    return pair
