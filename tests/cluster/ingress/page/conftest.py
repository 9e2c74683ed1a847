"""Headless Chromium, logged in to a cluster that has an API key."""

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.cluster.ingress.page.tab import Tab

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")


@pytest.fixture(scope="module")
def browser():
    if not CHROMIUM:
        pytest.skip("chromium is not installed")
    flags = "gpu quic background-networking component-update sync"
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=CHROMIUM, args=[f"--disable-{flag}" for flag in flags.split()]
        )


@pytest.fixture
def tab(browser, shared_server):
    with browser.new_context(
        http_credentials={"username": "", "password": shared_server.key}
    ) as context:
        context.set_default_timeout(60_000)
        tab = Tab(context, shared_server.url)
        yield tab
    assert tab.errors == []
    assert [r.url for r in tab.requests if not r.url.startswith(f"{shared_server.url}/")] == []
    shared_server.wait_until_idle(30)
